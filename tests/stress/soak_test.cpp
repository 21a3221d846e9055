#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <span>
#include <vector>

#include "tests/stress/small_trainer.h"
#include "tests/support/host_heap.h"
#include "tests/support/memory_debug.h"

#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace backreel::testing {
namespace {

constexpr int64_t kSteps = 20'000;
constexpr int64_t kStepsPerSample = 1000;
// By then the caches are full, cuBLAS has seen every GEMM, and CUDA has loaded every kernel.
constexpr int64_t kWarmupSteps = 5000;
constexpr int64_t kMiB = int64_t{1} << 20U;

int64_t heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

int64_t resident_bytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  REQUIRE(resident_pages > 0);
  return resident_pages * sysconf(_SC_PAGESIZE);
}

// By all processes, and so with what the driver holds for graphs and libraries.
int64_t bytes_used_on_card([[maybe_unused]] Device device) {
#ifdef BACKREEL_TESTS_HAVE_CUDA
  if (device.is_cuda()) {
    size_t unused = 0;
    size_t total = 0;
    REQUIRE(cudaMemGetInfo(&unused, &total) == cudaSuccess);
    return static_cast<int64_t>(total - unused);
  }
#endif
  return 0;
}

struct Footprint {
  int64_t live, cached;  // In the allocators of the device and the CPU.
  int64_t host_allocations, heap, resident, card;

  static Footprint on(Device device) {
    synchronize(device);
    const MemoryStats own = memory_stats(device);
    const MemoryStats cpu = device.is_cpu() ? MemoryStats{} : memory_stats(Device::cpu());
    return {.live = static_cast<int64_t>(own.live_bytes + cpu.live_bytes),
            .cached = static_cast<int64_t>(own.cached_bytes + cpu.cached_bytes),
            .host_allocations = host_heap::live_allocations(),
            .heap = heap_bytes(),
            .resident = resident_bytes(),
            .card = bytes_used_on_card(device)};
  }
};

// A run's footprint at each sample.
class History {
 public:
  History() { samples_.reserve(kSteps / kStepsPerSample); }

  void sample(Device device) { samples_.push_back(Footprint::on(device)); }

  int64_t after_warmup(int64_t Footprint::* figure) const {
    return samples_[(kWarmupSteps / kStepsPerSample) - 1].*figure;
  }
  // From the end of warm-up to the highest point of the second half.
  int64_t growth(int64_t Footprint::* figure) const {
    const auto second_half = std::span(samples_).last(samples_.size() / 2);
    return std::ranges::max(second_half, {}, figure).*figure - after_warmup(figure);
  }

 private:
  std::vector<Footprint> samples_;
};

using Schedule = std::function<BatchShape(int64_t step)>;

History train(const SmallTrainer::Setup& setup, const Schedule& shape_at) {
  const MemoryDebug off(false);
  // Blocks that earlier tests have left would hide a growing cache.
  for (const Device device : {setup.device, Device::cpu()}) empty_cache(device);
  SmallTrainer trainer(setup);
  History history;
  std::vector<double> losses;
  losses.reserve(kSteps / kStepsPerSample);
  for (int64_t step = 0; step < kSteps; ++step) {
    Tensors results = trainer.step(trainer.draw_batch(shape_at(step)));
    if ((step + 1) % kStepsPerSample != 0) continue;
    losses.push_back(results[0].item<double>());
    results.clear();  // Their size changes.
    history.sample(setup.device);
  }
  // A guess among 16 tokens would have 2.8.
  CHECK(*std::ranges::min_element(losses) < 1);
  CHECK(std::isfinite(losses.back()));
  return history;
}

void expect_flat(const SmallTrainer::Setup& setup, const Schedule& shape_at) {
  const History history = train(setup, shape_at);
  CHECK(history.growth(&Footprint::live) == 0);
  // A rare shape may still need one more cached block, and a list to keep it in.
  CHECK(history.growth(&Footprint::cached) <= history.after_warmup(&Footprint::cached) / 8);
  CHECK(history.growth(&Footprint::host_allocations) <= 16);
  // The smallest block, leaked in each step, would add half a MiB. A GPU's driver shares the heap.
  CHECK(history.growth(&Footprint::heap) <= (setup.device.is_cpu() ? kMiB / 8 : 2 * kMiB));
  CHECK(history.growth(&Footprint::resident) <= 8 * kMiB);

  // Another process may have taken memory on the card meanwhile. Unlike a leak, it will not in every run.
  constexpr int64_t kCardSlack = 4 * kMiB;
  int64_t card_growth = history.growth(&Footprint::card);
  for (int rerun = 0; rerun < 2 && card_growth > kCardSlack; ++rerun) {
    card_growth = train(setup, shape_at).growth(&Footprint::card);
  }
  CHECK(card_growth <= kCardSlack);
}

// Thousands of shapes first come up after warm-up, so anything kept for each shape would show.
DEVICE_TEST("soak: memory stays flat over 20,000 steps of ever new shapes [slow]") {
  expect_flat({device, device.is_cpu() ? f32 : bf16}, [](int64_t /*step*/) {
    return BatchShape{.tokens = any_between(1, 64),
                      .sequences = any_between(1, 24),
                      .experts = any_between(2, SmallTrainer::kMaxExperts)};
  });
}

// There are more shapes than graphs are kept, so graphs are dropped and captured again all along. Each sample
// falls at the same point of the cycle.
GPU_TEST("soak: and over 20,000 captured steps of recurring shapes [slow]") {
  expect_flat({device, bf16, true}, [](int64_t step) {
    constexpr int64_t kShapes = 10;
    constexpr int64_t kStepsPerShape = 20;
    static_assert(kStepsPerSample % (kShapes * kStepsPerShape) == 0);
    const int64_t which = step / kStepsPerShape % kShapes;
    return BatchShape{.tokens = 5 + (6 * which), .sequences = 1 + (which % 4), .experts = 2 + (which % 7)};
  });
}

}  // namespace
}  // namespace backreel::testing
