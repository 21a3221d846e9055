#pragma once

#include "bench/harness/benchmark.h"

namespace bench {

// How long to time a case.
struct TimingBudget {
  std::int64_t min_rounds = 9;
  double target_seconds = 0.2;
  double cpu_turn_seconds = 0.04;
  double gpu_turn_seconds = 0;
};

// Runs something once and returns its microseconds.
using TimedCall = std::function<double()>;

struct Medians {
  std::vector<double> microseconds;  // One for each call.
  std::int64_t rounds = 0;
};

// After a warm-up round, each round gives every call one turn, so that thermal throttling slows all alike.
// A turn counts as at least `turn_seconds` of the budget.
Medians time_interleaved(const std::vector<TimedCall>& timed_calls, const TimingBudget& budget,
                         double turn_seconds = 0);

// Repeats a call until it has taken `seconds`, and returns the median of the later half. The earlier half is
// a warm-up: a worker thread that has just woken can share the caller's core for milliseconds.
double time_repeatedly(const TimedCall& call, double seconds);

struct Timing {
  std::string name;
  double microseconds = 0;
  std::optional<Memory> memory;
};

struct Rate {
  double value;
  const char* unit;
};

struct Measurement {
  std::vector<Timing> passes, floors;
  std::int64_t rounds = 0;
  Work work;
  Sizes group_sizes;
  std::string note;

  const Timing& floor() const { return *std::ranges::max_element(floors, {}, &Timing::microseconds); }
  double share_of_floor(const Timing& pass) const { return floor().microseconds / pass.microseconds; }
  Rate rate(const Timing& pass) const;
};

// Times a fixture's passes and floors, interleaved with the peer if there is one.
Measurement measure(const Fixture& fixture, Machine& machine, const TimingBudget& budget,
                    const TimedCall& peer = {});

}  // namespace bench
