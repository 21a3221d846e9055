#pragma once

#include "bench/harness/benchmark.h"

namespace bench {

// How long to time a case.
struct Effort {
  std::int64_t least_rounds = 9;
  double enough_seconds = 0.2;
  double cpu_turn_seconds = 0.04;
};

// Runs something once and returns its microseconds.
using Contender = std::function<double()>;

struct Medians {
  std::vector<double> microseconds;  // One for each contender.
  std::int64_t rounds = 0;
};

// After one round to warm up, the contenders take turns, so that a warming chip slows them all alike.
// A turn counts towards the effort with at least `turn_seconds`.
Medians time_in_turns(const std::vector<Contender>& contenders, const Effort& effort,
                      double turn_seconds = 0);

// Repeats a call until it has taken `seconds`, and returns the median of the later half. The earlier half is
// a warm-up: a worker thread that has just woken can share the caller's core for milliseconds.
double time_repeatedly(const Contender& call, double seconds);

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

// Times a trial's passes and floors, in turns with the peer if there is one.
Measurement measure(const GradcheckRunner& trial, Machine& machine, const Effort& effort,
                    const Contender& peer = {});

}  // namespace bench
