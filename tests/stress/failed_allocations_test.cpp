#include <string>
#include <vector>

#include "tests/stress/allocation_failure.h"
#include "tests/stress/small_trainer.h"
#include "tests/support/cpu_testing.h"
#include "tests/support/memory_debug.h"

namespace backreel::testing {
namespace {

using enum AllocationFailure::Of;
using enum AllocationFailure::Lasts;
using enum AllocationFailure::Outcome;

constexpr BatchShape kShape{.tokens = 24, .sequences = 3, .experts = 4};
constexpr BatchShape kOtherShape{.tokens = 9, .sequences = 2, .experts = 3};
// So few tokens that attention takes its kernels for decoding.
constexpr BatchShape kDecodingShape{.tokens = 5, .sequences = 2, .experts = 2};

struct MemoryUse {
  size_t device_bytes, cpu_bytes;
  int64_t host_allocations;

  static MemoryUse on(Device device) {
    // The CPU cache's free lists are on the heap. A GPU's cache stays, since refilling it takes too long.
    empty_cache(Device::cpu());
    return {memory_stats(device).live_bytes, memory_stats(Device::cpu()).live_bytes,
            host_heap::live_allocations()};
  }
};

void require_same(const MemoryUse& after, const MemoryUse& before) {
  REQUIRE(after.device_bytes == before.device_bytes);
  REQUIRE(after.cpu_bytes == before.cpu_bytes);
  REQUIRE(after.host_allocations == before.host_allocations);
}

// A trainer that has taken some steps, and the batch for its next.
class Run {
 public:
  Run(const SmallTrainer::Setup& setup, const std::vector<BatchShape>& earlier, const BatchShape& next)
      : trainer_(setup) {
    for (const BatchShape& shape : earlier) trainer_.step(trainer_.draw_batch(shape));
    batch_ = trainer_.draw_batch(next);
  }

  void step() {
    manual_seed(1);  // A step that failed may have drawn the mask of a dropout.
    results_ = trainer_.step(batch_);
  }
  void zero_grad() { trainer_.zero_grad(); }

  // Of the step's results and the weights, which also show a wrong optimizer moment or step count.
  std::string bits() const {
    std::string all;
    for (const Tensors* tensors : {&results_, &trainer_.parameters()}) {
      for (const Tensor& tensor : *tensors) {
        const Tensor dense = tensor.detach().to(Device::cpu()).contiguous();
        all.append(static_cast<const char*>(dense.raw_data()), dense.numel() * element_size(dense.dtype()));
      }
    }
    return all;
  }

 private:
  SmallTrainer trainer_;
  Tensors batch_, results_;
};

struct Scenario {
  SmallTrainer::Setup setup;
  std::vector<BatchShape> earlier = {};
  BatchShape shape = kShape;

  Run start() const { return {setup, earlier, shape}; }
};

struct Tally {
  int64_t thrown = 0, absorbed = 0;
};

// Fails each allocation of the scenario's step in turn, each time on a new trainer.
Tally fail_each_allocation(const AllocationFailure& failure, const Scenario& scenario) {
  const Device device = scenario.setup.device;
  INFO(printed(scenario.setup.dtype), ", after ", scenario.earlier.size(), " steps");
  // A GPU would spend minutes in cudaMalloc.
  const MemoryDebug debug(memory_debug() && device.is_cpu());
  const CpuSettings settings;
  set_num_threads(2);

  // This also runs the library's one-time allocations.
  Run baseline = scenario.start();
  baseline.step();
  const std::string expected = baseline.bits();

  Tally tally;
  for (int64_t granted = 0;; ++granted) {
    INFO("failing after ", granted, " allocations");
    Run run = scenario.start();
    const MemoryUse before = MemoryUse::on(device);
    const AllocationFailure::Outcome outcome = failure.inject(granted, [&run] { run.step(); });
    if (outcome == thrown) {
      run.zero_grad();
      require_same(MemoryUse::on(device), before);
      run.step();
    }
    const bool has_same_bits = run.bits() == expected;
    REQUIRE(has_same_bits);
    if (outcome == never_reached) return tally;
    ++(outcome == thrown ? tally.thrown : tally.absorbed);
  }
}

// `min_thrown` shows that the failures reached the step at all.
void fail_each_block(const Scenario& scenario, int64_t min_thrown = 50) {
  const Tally tally = fail_each_allocation({blocks, one_allocation}, scenario);
  CHECK(tally.thrown >= min_thrown);
  CHECK(tally.absorbed == 0);
}

void fail_each_new(AllocationFailure::Lasts lasts, const Scenario& scenario, int64_t min_thrown = 400) {
  CHECK(fail_each_allocation({heap, lasts}, scenario).thrown >= min_thrown);
}

DEVICE_TEST("failed allocations: a step can be repeated after any block is refused") {
  for (const DType dtype : {f32, bf16}) {
    fail_each_block({.setup = {device, dtype}});
    fail_each_block({.setup = {device, dtype}, .earlier = {kOtherShape}});
  }
}

CPU_TEST("failed allocations: so can a step whose kernels take their scratch on several threads") {
  fail_each_block({.setup = {.device = device, .width = 64}, .shape = {160, 3, 4}});
}

DEVICE_TEST("failed allocations: a step can be repeated after any operator new fails") {
  fail_each_new(to_the_end, {.setup = {device, bf16}});
  fail_each_new(one_allocation, {.setup = {device, f32}, .earlier = {kOtherShape}});
}

DEVICE_TEST("failed allocations: the same with the other dtypes, steps and failure durations [slow]") {
  for (const AllocationFailure::Lasts lasts : {one_allocation, to_the_end}) {
    fail_each_new(lasts, {.setup = {device, f32}});
    fail_each_new(lasts, {.setup = {device, bf16}, .earlier = {kOtherShape}});
  }
}

SmallTrainer::Setup transformer(Device device, DType dtype, bool is_captured = false) {
  return {.device = device, .dtype = dtype, .is_captured = is_captured, .is_transformer = true};
}

DEVICE_TEST("failed allocations: a transformer's step can be repeated after any block is refused") {
  fail_each_block({.setup = transformer(device, bf16)});
  fail_each_block({.setup = transformer(device, f32), .shape = kDecodingShape});
}

DEVICE_TEST("failed allocations: and after any operator new fails") {
  fail_each_new(to_the_end, {.setup = transformer(device, bf16), .shape = kDecodingShape});
}

DEVICE_TEST("failed allocations: the same for a transformer's other steps [slow]") {
  for (const DType dtype : {f32, bf16}) {
    const Scenario scenario{
        .setup = transformer(device, dtype), .earlier = {kOtherShape}, .shape = {128, 1, 2}};
    for (const AllocationFailure::Lasts lasts : {one_allocation, to_the_end}) fail_each_new(lasts, scenario);
  }
}

// Apart from the transformer, whose tests take time with the square of its allocations.
DEVICE_TEST("failed allocations: the indexer and sparse attention can be repeated") {
  const MemoryDebug debug(memory_debug() && device.is_cpu());
  const CpuSettings settings;
  set_num_threads(2);
  const Tensor x = normal({1, 6, 2, 576}, device, bf16) / 8;
  const auto gradient = [&] {
    const Tensor q = leaf(x);
    const Tensor k = q.slice(2, 0, 1);
    const Tensors indexer{q.slice(3, 0, 16), k.select(2, 0).slice(2, 0, 16), q.select(3, 0)};
    const Tensor lists = indexer_topk(indexer[0], indexer[1], indexer[2], {}, {}, 4);
    const Tensor out = sparse_attention(q, k, k.slice(3, 0, 512), lists);
    (sum(out).to(f32) + sum(indexer_scores(indexer[0], indexer[1], indexer[2]))).backward();
    return q.grad();
  };
  const Tensor expected = gradient();
  for (const AllocationFailure& failure :
       {AllocationFailure(blocks, one_allocation), {heap, one_allocation}, {heap, to_the_end}}) {
    for (int64_t granted = 0;; ++granted) {
      INFO("failing after ", granted, " allocations");
      const MemoryUse before = MemoryUse::on(device);
      Tensor actual;
      const auto outcome = failure.inject(granted, [&] { actual = gradient(); });
      if (outcome == thrown) require_same(MemoryUse::on(device), before);
      expect_same_bits(outcome == thrown ? gradient() : actual, expected);
      if (outcome != never_reached) continue;
      CHECK(granted >= 10);
      break;
    }
  }
}

GPU_TEST("failed allocations: a refused block leaves no trace of a capture") {
  fail_each_block({.setup = {device, bf16, true}});
  fail_each_block({.setup = {device, f32, true}, .earlier = {kOtherShape}});
  fail_each_block({.setup = transformer(device, bf16, true)});
}

GPU_TEST("failed allocations: nor does a failed operator new [slow]") {
  fail_each_new(to_the_end, {.setup = {device, bf16, true}});
  fail_each_new(one_allocation, {.setup = {device, f32, true}, .earlier = {kOtherShape}});
}

// A replay allocates little but its three results.
GPU_TEST("failed allocations: a replay that throws has not run") {
  const Scenario replay{.setup = {device, bf16, true}, .earlier = {kShape}};
  fail_each_block(replay, 3);
  for (const AllocationFailure::Lasts lasts : {one_allocation, to_the_end}) fail_each_new(lasts, replay, 3);
}

CPU_TEST("failed allocations: a failed optimizer step leaves a waiting tape valid") {
  const Tensor weights = leaf(ones({3}));
  SGD optimizer({weights});
  for (int64_t granted = 0;; ++granted) {
    optimizer.zero_grad();
    const Tensor loss = sum(weights * weights);
    loss.backward({.retain_tape = true});
    if (AllocationFailure(heap, to_the_end).inject(granted, [&] { optimizer.step(); }) != thrown) break;
    loss.backward();
    expect_values(weights.grad(), {4, 4, 4});
  }
  expect_rounded(weights, full({3}, 0.998));
}

GPU_TEST("failed allocations: an optimizer steps on all its devices or on none") {
  for (int64_t granted = 0;; ++granted) {
    const Tensors weights{leaf(ones({3})), leaf(ones({3}, {.device = device}))};
    AdamW optimizer(weights, {.lr = 0.25, .weight_decay = 0});
    for (const Tensor& one : weights) sum(one).backward();
    const auto outcome = AllocationFailure(heap, to_the_end).inject(granted, [&] { optimizer.step(); });
    if (outcome == thrown) optimizer.step();
    for (const Tensor& one : weights) expect_rounded(one, full({3}, 0.75));
    if (outcome == never_reached) break;
  }
}

CPU_TEST("failed allocations: a tape is dropped without any memory") {
  const Tensor weights = leaf(ones({3}));
  const MemoryUse before = MemoryUse::on(device);
  Tensor y = weights;
  for (int i = 0; i < 100; ++i) y = exp(weights) * y;
  CHECK(AllocationFailure(heap, to_the_end).inject(0, [&y] { y = {}; }) != thrown);
  require_same(MemoryUse::on(device), before);
}

CPU_TEST("failed allocations: an error's message is never cut short") {
  const Tensor x = ones({2, 3});
  const auto misuse = [&x] { matmul(x, x); };
  const std::string whole = error_from(misuse);
  for (int64_t granted = 0;; ++granted) {
    std::string said;
    const auto outcome =
        AllocationFailure(heap, one_allocation).inject(granted, [&] { said = error_from(misuse); });
    if (outcome != thrown) CHECK(said == whole);
    if (outcome == never_reached) break;
  }
}

}  // namespace
}  // namespace backreel::testing
