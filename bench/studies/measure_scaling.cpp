#include <backreel/memory.h>
#include <backreel/random.h>

#include <cmath>
#include <cstdio>
#include <iostream>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/format.h"
#include "bench/harness/measure.h"
#include "bench/harness/selection.h"
#include "bench/ops/layer.h"
#include "bench/studies/command_line.h"

namespace bench {
namespace {

constexpr const char* kSummary =
    "Runs each op's largest case and a tenth of it, and fails if time or memory grows faster than the work.";
constexpr double kTimeSlack = 1.5;
// The allocator may round a block up by an eighth, and kernels pad to whole tiles.
constexpr double kMemorySlack = 1.25;
constexpr int kAttempts = 3;
constexpr TimingBudget kBudget{.min_rounds = 5, .target_seconds = 0.1};

struct Study {
  std::string op;
  Names work_axes;                 // Their product ranks the workloads.
  std::vector<Names> shrunk_axes;  // Each list shrinks together. One axis of it is a factor of the work.
};

std::vector<Study> studies() {
  return {{"gmm", {"rows", "k", "n"}, {{"rows"}, {"groups", "rows"}, {"k"}, {"n"}}},
          {"token_shift", {"batch", "tokens", "width"}, {{"tokens"}, {"width"}}},
          {"rwkv7", {"batch", "length", "heads", "width"}, {{"length"}, {"heads"}}},
          {"topk", {"rows", "length"}, {{"rows"}, {"length"}}},
          {"nearest", {"queries", "points", "features"}, {{"queries"}, {"points"}, {"features"}}},
          {"knn", {"queries", "points", "features"}, {{"queries"}, {"points"}, {"features"}}},
          {"kmeans", {"points", "clusters", "features"}, {{"points"}, {"clusters"}}},
          {"step", {"width", "layers", "hidden", "batch", "length"}, {{"length"}, {"layers"}}}};
}

std::size_t position_of(const Case& c, const std::string& axis) {
  return std::ranges::find(c.benchmark->axes, axis) - c.benchmark->axes.begin();
}

double product_of(const Case& c, const Names& axes) {
  double product = 1;
  for (const std::string& axis : axes) product *= static_cast<double>(c.shape.at(position_of(c, axis)));
  return product;
}

// Of the cases that run on the device by default. The other axes break a tie, then backward, and then
// the first wins.
Case largest_case(const Study& study, br::Device device) {
  const Benchmark& benchmark = *std::ranges::find(all_benchmarks(), study.op, &Benchmark::name);
  return std::ranges::max(select_cases({.benchmark = &benchmark}, device, 0), {}, [&](const Case& c) {
    return std::tuple{product_of(c, study.work_axes), product_of(c, benchmark.axes), !c.has(kForward)};
  });
}

// A long axis stays aligned: a slower kernel for the tenth would hide growth.
std::int64_t tenth_of(std::int64_t size) {
  const std::int64_t unit = size >= 640 ? 16 : 1;
  return unit * std::max<std::int64_t>(std::llround(static_cast<double>(size) / 10 / unit), 1);
}

Case tenth_of(Case c, const Names& axes) {
  for (const std::string& axis : axes) {
    std::int64_t& size = c.shape.at(position_of(c, axis));
    size = tenth_of(size);
  }
  return c;
}

// What the call adds to its inputs, which grow with the work anyway. A training step counts its model too.
std::size_t peak_bytes_of(const Call& pass, br::Device device) {
  if (pass.memory) return pass.memory->peak;
  const std::size_t before = br::memory_stats(device).live_bytes;
  br::reset_peak_memory(device);
  pass.run();
  return br::memory_stats(device).peak_bytes - before;
}

// Of one pass.
struct Cost {
  std::string pass;
  double work, microseconds, floor_microseconds, peak_bytes;
};

std::vector<Cost> costs_of(const Case& c, Machine& machine) {
  br::empty_cache(machine.device());
  br::manual_seed(0);
  const Fixture fixture = c.benchmark->set_up(c, machine);
  fixture.check(fixture.answer());
  const Measurement measured = measure(fixture, machine, kBudget);
  std::vector<Cost> costs;
  costs.reserve(fixture.passes.size());
  for (std::size_t i = 0; i < fixture.passes.size(); ++i) {
    costs.push_back({.pass = fixture.passes[i].name,
                     .work = fixture.work.amount,
                     .microseconds = measured.passes[i].microseconds,
                     .floor_microseconds = measured.floor().microseconds,
                     .peak_bytes = static_cast<double>(peak_bytes_of(fixture.passes[i], machine.device()))});
  }
  return costs;
}

// The whole's cost over the tenth's.
struct Growth {
  std::string pass;
  double work, time, floor, memory;

  bool time_is_within_limit() const { return time <= kTimeSlack * std::max(work, floor); }
  bool memory_is_within_limit() const { return memory <= kMemorySlack * work; }
};

std::vector<Growth> growths_between(const std::vector<Cost>& tenth, const std::vector<Cost>& whole) {
  std::vector<Growth> growths;
  growths.reserve(whole.size());
  for (std::size_t i = 0; i < whole.size(); ++i) {
    growths.push_back({.pass = whole[i].pass,
                       .work = whole[i].work / tenth[i].work,
                       .time = whole[i].microseconds / tenth[i].microseconds,
                       .floor = whole[i].floor_microseconds / tenth[i].floor_microseconds,
                       .memory = whole[i].peak_bytes / tenth[i].peak_bytes});
  }
  return growths;
}

void print_heading(const Machine& machine) {
  std::cout
      << machine.hardware() << "\nEach figure is the whole's over the tenth's.\nTime may grow " << kTimeSlack
      << " times as much as the work, or as the floor if that grows more, as it does when a tenth fits in "
         "a cache.\nA time beyond that is measured up to "
      << kAttempts << " times, since noise does not repeat. Peak memory may grow " << kMemorySlack
      << " times as much as the work.\n";
}

void print_row(const Names& axes, const Case& tenth, const Growth& growth) {
  std::printf("  %-13s %-26s %-13s %6.1f %6.1f %6.1f %6.1f%s%s\n", joined(axes, ", ").c_str(),
              joined(tenth.shape, "x").c_str(), growth.pass.c_str(), growth.work, growth.time, growth.floor,
              growth.memory, growth.time_is_within_limit() ? "" : "  TOO SLOW",
              growth.memory_is_within_limit() ? "" : "  TOO MUCH MEMORY");
  std::fflush(stdout);
}

// Prints its rows, and returns whether all are within the limits.
bool run_study(const Study& study, Machine& machine) {
  const Case whole = largest_case(study, machine.device());
  std::printf("\n%s\n  %-13s %-26s %-13s %6s %6s %6s %6s\n", full_label(whole).c_str(), "along", "the tenth",
              "pass", "work", "time", "floor", "memory");
  std::vector<Cost> whole_costs = costs_of(whole, machine);
  bool passed = true;
  for (const Names& axes : study.shrunk_axes) {
    const Case tenth = tenth_of(whole, axes);
    std::vector<Growth> growths = growths_between(costs_of(tenth, machine), whole_costs);
    for (int attempt = 1; attempt < kAttempts && !std::ranges::all_of(growths, &Growth::time_is_within_limit);
         ++attempt) {
      whole_costs = costs_of(whole, machine);
      growths = growths_between(costs_of(tenth, machine), whole_costs);
    }
    for (const Growth& growth : growths) {
      print_row(axes, tenth, growth);
      passed = passed && growth.time_is_within_limit() && growth.memory_is_within_limit();
    }
  }
  return passed;
}

bool run_studies(br::Device device) {
  const std::unique_ptr<Machine> machine = machine_for(device);
  print_heading(*machine);
  bool passed = true;
  for (const Study& study : studies()) passed = run_study(study, *machine) && passed;
  std::cout << (passed ? "\nNothing grows faster than the work.\n"
                       : "\nSomething grows faster than the work.\n");
  return passed;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  std::string device = "auto";
  const auto add_arguments = [&](CLI::App& app) { bench::add_device(app, "--device", device); };
  return bench::run_study_program(argc, argv, bench::kSummary, add_arguments,
                                  [&] { return bench::run_studies(backreel::Device::parse(device)); });
}
