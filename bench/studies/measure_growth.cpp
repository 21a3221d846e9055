#include <backreel/backreel.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "bench/studies/command_line.h"
#include "bench/studies/timing.h"

namespace {

namespace br = backreel;
using std::int64_t;

constexpr const char* kSummary =
    "Runs patterns of calls at two sizes ten times apart, and fails if a cost grows faster than the work.";
constexpr double kMB = 1e6;
// Linear growth is 10, or more where only the smaller size fits in a cache. Quadratic growth is 100.
constexpr double kMaxTimeGrowth = 40;
constexpr double kCublasWorkspace = 32 << 20;

struct Cost {
  double milliseconds;
  double bytes;         // What it took.
  double needed_bytes;  // What its tensors hold.
};

struct Study {
  const char* name;
  int64_t size;  // The smaller.
  double max_bytes_over_needed;
  std::function<Cost(int64_t size, br::Device device)> run;
};

double bytes_of(const br::Tensors& tensors) {
  double bytes = 0;
  for (const br::Tensor& tensor : tensors) {
    bytes += static_cast<double>(tensor.numel() * br::element_size(tensor.dtype()));
  }
  return bytes;
}

// The median time of what `prepare` returns, and the peak memory that it adds.
Cost cost_of(br::Device device, double needed_bytes, const std::function<std::function<void()>()>& prepare) {
  std::vector<double> times;
  double peak = 0;
  for (int round = 0; round < 5; ++round) {
    const std::function<void()> work = prepare();
    br::synchronize(device);
    const std::size_t before = br::memory_stats(device).live_bytes;
    br::reset_peak_memory(device);
    times.push_back(1e3 * bench::seconds_for([&] {
                      work();
                      br::synchronize(device);
                    }));
    peak = std::max(peak, static_cast<double>(br::memory_stats(device).peak_bytes - before));
  }
  return {bench::median(times), peak, needed_bytes};
}

br::Tensor parameter(const br::Shape& shape, br::Device device) {
  return br::randn(shape, {.device = device, .requires_grad = true});
}

// Of backward through `count` parts of x.
Cost parts_cost(br::Tensor x, int64_t count, const std::function<br::Tensor(int64_t)>& part) {
  return cost_of(x.device(), bytes_of({x}), [&] {
    x.clear_grad();
    br::Tensor total = br::scalar(0, x.options());
    for (int64_t i = 0; i < count; ++i) total = total + br::sum(part(i));
    return [total] { total.backward(); };
  });
}

Cost selects(int64_t steps, br::Device device) {
  const br::Tensor x = parameter({steps, 8, 512}, device);
  return parts_cost(x, steps, [&](int64_t t) { return x.select(0, t); });
}

Cost selects_of_views(int64_t steps, br::Device device) {
  const br::Tensor x = parameter({8, steps, 512}, device);
  return parts_cost(x, steps, [&](int64_t t) { return x.transpose(0, 1).select(0, t); });
}

Cost lookups(int64_t count, br::Device device) {
  const br::Tensor table = parameter({200 * count, 256}, device);
  const br::Tensor ids = br::randint(0, table.size(0), {count, 16}, {.device = device});
  return parts_cost(table, count, [&](int64_t i) { return br::embedding(ids.select(0, i), table); });
}

// Forward and backward.
Cost matmul_cost(br::Tensor a, br::Tensor b) {
  Cost cost = cost_of(a.device(), bytes_of({a, b, br::matmul(a, b)}), [&] {
    a.clear_grad();
    b.clear_grad();
    return [&] { br::sum(br::matmul(a, b)).backward(); };
  });
  if (a.device().is_cuda()) cost.needed_bytes += kCublasWorkspace;
  return cost;
}

Cost matrix_times_columns(int64_t count, br::Device device) {
  return matmul_cost(parameter({512, 512}, device), parameter({count, 512, 1}, device));
}

Cost queries_times_shared_keys(int64_t count, br::Device device) {
  return matmul_cost(parameter({2, count, 1, 128}, device), parameter({2, 1, 128, 4096}, device));
}

Cost clipping(int64_t rows, br::Device device) {
  br::Tensor w = parameter({rows, 4096}, device);
  return cost_of(device, bytes_of({w}), [&] {
    w.set_grad(w.detach());
    return [&] { br::clip_grad_norm({w}, 1); };
  });
}

// `bytes` is the peak of live and cached memory together, and `needed_bytes` the peak of live memory.
Cost varying_lengths(int64_t longest, br::Device /*device*/) {
  const br::Device cpu = br::Device::cpu();
  br::Tensor w = parameter({256, 256}, cpu);
  br::empty_cache(cpu);
  std::size_t held = 0;
  const Cost cost = cost_of(cpu, 0, [&] {
    return [&] {
      for (const int64_t length : br::randint(1, longest, {20}).to_vector<int64_t>()) {
        br::Tensor x = br::ones({length, 256});
        for (int layer = 0; layer < 4; ++layer) x = br::tanh(br::matmul(x, w));
        br::sum(x).backward();
        const br::MemoryStats now = br::memory_stats(cpu);
        held = std::max(held, now.live_bytes + now.cached_bytes);
      }
    };
  });
  return {cost.milliseconds, static_cast<double>(held), cost.bytes};
}

// `bytes` is the traffic that the profiler reports, and `needed_bytes` a read and a write of the rows.
Cost profiled_lookup(int64_t entries, br::Device device) {
  const br::Tensor table = br::zeros({entries, 256}, {.device = device});
  const br::Tensor ids = br::randint(0, entries, {16}, {.device = device});
  br::Profiler profiler;
  const br::Tensor rows = br::embedding(ids, table);
  const br::OpProfile op = profiler.stop().ops().at(0);
  return {op.device_seconds * 1e3, static_cast<double>(op.bytes), bytes_of({rows, rows, ids})};
}

std::vector<Study> studies() {
  return {{"backward through n selects", 200, 1.25, selects},
          {"the same, each of a new view", 200, 1.25, selects_of_views},
          {"n lookups in 200n rows, backward", 25, 1.25, lookups},
          {"[512,512] @ [n,512,1]", 50, 3, matrix_times_columns},
          {"[2,n,1,128] @ [2,1,128,4096]", 16, 3, queries_times_shared_keys},
          {"clip_grad_norm of [n,4096]", 1600, 0.01, clipping},
          {"the CPU's cache, lengths up to n", 1200, 3, varying_lengths},
          {"profiled lookup in n rows", 20'000, 1.25, profiled_lookup}};
}

bool run_study(const Study& study, br::Device device) {
  bool passed = true;
  double smaller_time = 0;
  for (const int64_t size : {study.size, 10 * study.size}) {
    br::manual_seed(0);
    const Cost cost = study.run(size, device);
    const bool is_slow = size > study.size && cost.milliseconds > kMaxTimeGrowth * smaller_time;
    const bool is_large = cost.bytes > study.max_bytes_over_needed * cost.needed_bytes;
    std::printf("%-34s %7lld %10.3f %9.2f %9.2f%s%s\n", size == study.size ? study.name : "",
                static_cast<long long>(size), cost.milliseconds, cost.bytes / kMB, cost.needed_bytes / kMB,
                is_slow ? "  TOO SLOW" : "", is_large ? "  TOO MANY BYTES" : "");
    std::fflush(stdout);
    smaller_time = cost.milliseconds;
    passed = passed && !is_slow && !is_large;
  }
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  std::string device = "auto";
  const auto add_arguments = [&](CLI::App& app) { bench::add_device(app, "--device", device); };
  return bench::run_study_program(argc, argv, kSummary, add_arguments, [&] {
    std::printf("%-34s %7s %10s %9s %9s\n", "pattern", "n", "ms", "MB", "job's MB");
    bool passed = true;
    for (const Study& study : studies()) passed = run_study(study, br::Device::parse(device)) && passed;
    return passed;
  });
}
