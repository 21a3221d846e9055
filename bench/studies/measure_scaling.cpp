// Runs each op on its largest benchmark and on a tenth of it, and fails if time or memory grows faster than
// the work. Usage: measure_scaling [--device DEVICE]
#include <backreel/memory.h>
#include <backreel/random.h>

#include <cmath>
#include <cstdio>
#include <iostream>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/measure.h"
#include "bench/harness/phrases.h"
#include "bench/harness/selection.h"

namespace bench {
namespace {

constexpr double kTimeSlack = 1.5;
// A block may be an eighth too large, and kernels pad to whole tiles.
constexpr double kMemorySlack = 1.25;
constexpr int kAttempts = 3;
constexpr Effort kEffort{.least_rounds = 5, .enough_seconds = 0.1};

struct Study {
  std::string op;
  Names work_axes;          // Their product ranks the workloads.
  std::vector<Names> cuts;  // Each lists axes that shrink together, and of which one is a factor of the work.
};

std::vector<Study> studies() {
  return {{"gmm", {"rows", "k", "n"}, {{"rows"}, {"groups", "rows"}, {"k"}, {"n"}}},
          {"token_shift", {"batch", "tokens", "width"}, {{"tokens"}, {"width"}}},
          {"topk", {"rows", "length"}, {{"rows"}, {"length"}}},
          {"nearest", {"queries", "points", "features"}, {{"queries"}, {"points"}, {"features"}}},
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

// Of the cases that run on the device by default. The other axes break a tie, and then the first wins.
Case largest_case(const Study& study, br::Device device) {
  const Benchmark& benchmark = *std::ranges::find(all_benchmarks(), study.op, &Benchmark::name);
  return std::ranges::max(select_cases({.benchmark = &benchmark}, device, 0), {}, [&](const Case& c) {
    return std::pair{product_of(c, study.work_axes), product_of(c, benchmark.axes)};
  });
}

// A long axis stays aligned: a slower kernel for the tenth would flatter the whole.
std::int64_t tenth_of(std::int64_t size) {
  const std::int64_t unit = size >= 640 ? 16 : 1;
  return unit * std::max<std::int64_t>(std::llround(static_cast<double>(size) / 10 / unit), 1);
}

Case tenth_of(Case c, const Names& cut) {
  for (const std::string& axis : cut) {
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
  const GradcheckRunner trial = c.benchmark->set_up(c, machine);
  trial.check(trial.answer());
  const Measurement measured = measure(trial, machine, kEffort);
  std::vector<Cost> costs;
  costs.reserve(trial.passes.size());
  for (std::size_t i = 0; i < trial.passes.size(); ++i) {
    costs.push_back({.pass = trial.passes[i].name,
                     .work = trial.work.amount,
                     .microseconds = measured.passes[i].microseconds,
                     .floor_microseconds = measured.floor().microseconds,
                     .peak_bytes = static_cast<double>(peak_bytes_of(trial.passes[i], machine.device()))});
  }
  return costs;
}

// The whole's cost over the tenth's.
struct Growth {
  std::string pass;
  double work, time, floor, memory;

  bool time_keeps_pace() const { return time <= kTimeSlack * std::max(work, floor); }
  bool memory_keeps_pace() const { return memory <= kMemorySlack * work; }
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

void print_row(const Names& cut, const Case& tenth, const Growth& growth) {
  std::printf("  %-13s %-26s %-13s %6.1f %6.1f %6.1f %6.1f%s%s\n", joined(cut, ", ").c_str(),
              joined(tenth.shape, "x").c_str(), growth.pass.c_str(), growth.work, growth.time, growth.floor,
              growth.memory, growth.time_keeps_pace() ? "" : "  TOO SLOW",
              growth.memory_keeps_pace() ? "" : "  TOO MUCH MEMORY");
  std::fflush(stdout);
}

// Prints its rows, and says whether all keep pace with the work.
bool run_study(const Study& study, Machine& machine) {
  const Case whole = largest_case(study, machine.device());
  std::printf("\n%s\n  %-13s %-26s %-13s %6s %6s %6s %6s\n", full_label(whole).c_str(), "along", "the tenth",
              "pass", "work", "time", "floor", "memory");
  std::vector<Cost> whole_costs = costs_of(whole, machine);
  bool keeps_pace = true;
  for (const Names& cut : study.cuts) {
    const Case tenth = tenth_of(whole, cut);
    std::vector<Growth> growths = growths_between(costs_of(tenth, machine), whole_costs);
    for (int attempt = 1; attempt < kAttempts && !std::ranges::all_of(growths, &Growth::time_keeps_pace);
         ++attempt) {
      whole_costs = costs_of(whole, machine);
      growths = growths_between(costs_of(tenth, machine), whole_costs);
    }
    for (const Growth& growth : growths) {
      print_row(cut, tenth, growth);
      keeps_pace = keeps_pace && growth.time_keeps_pace() && growth.memory_keeps_pace();
    }
  }
  return keeps_pace;
}

bool run_studies(br::Device device) {
  const std::unique_ptr<Machine> machine = machine_for(device);
  print_heading(*machine);
  bool keeps_pace = true;
  for (const Study& study : studies()) keeps_pace = run_study(study, *machine) && keeps_pace;
  std::cout << (keeps_pace ? "\nNothing grows faster than the work.\n"
                           : "\nSomething grows faster than the work.\n");
  return keeps_pace;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  if (argc != 1 && (argc != 3 || std::string_view(argv[1]) != "--device")) {
    std::cerr << "Usage: measure_scaling [--device DEVICE]\n";
    return 2;
  }
  return bench::run_studies(backreel::Device::parse(argc == 3 ? argv[2] : "auto")) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "measure_scaling: " << error.what() << '\n';
  return 1;
}
