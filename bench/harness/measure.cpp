#include "bench/harness/measure.h"

#include <numeric>

#include "bench/harness/draws.h"

namespace bench {
namespace {

constexpr std::int64_t kMaxRounds = 201;

// A call inherits the clock speed and caches of the one before it, so each round has a new order.
Sizes draw_order(std::int64_t count) {
  const std::vector<double> keys = draw_fractions(count);
  Sizes order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&keys](std::int64_t i) { return keys[i]; });
  return order;
}

double median_of(std::span<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

Medians time_interleaved(const std::vector<TimedCall>& timed_calls, const TimingBudget& budget,
                         double turn_seconds) {
  for (const TimedCall& call : timed_calls) call();

  Medians medians;
  std::vector<std::vector<double>> samples(timed_calls.size());
  double seconds = 0;
  while (medians.rounds < budget.min_rounds ||
         (medians.rounds < kMaxRounds && seconds < budget.target_seconds)) {
    for (const std::int64_t i : draw_order(std::ssize(timed_calls))) {
      seconds += std::max(samples[i].emplace_back(timed_calls[i]()) / 1e6, turn_seconds);
    }
    ++medians.rounds;
  }
  for (std::vector<double>& times : samples) medians.microseconds.push_back(median_of(times));
  return medians;
}

double time_repeatedly(const TimedCall& call, double seconds) {
  // A call too short for the clock must still count, or the loop would never end.
  constexpr double kMinMicroseconds = 1;
  std::vector<double> times;
  for (double spent = 0; times.empty() || spent < seconds * 1e6;) {
    spent += std::max(times.emplace_back(call()), kMinMicroseconds);
  }
  return median_of(std::span(times).subspan(times.size() / 2));
}

Rate Measurement::rate(const Timing& pass) const {
  if (work.unit == Work::Unit::op) return {pass.microseconds / work.amount, "us/op"};
  const double per_microsecond = work.amount / pass.microseconds;
  if (work.unit == Work::Unit::flop) return {per_microsecond / 1e6, "TFLOP/s"};
  return {per_microsecond / 1e3, "GB/s"};
}

Measurement measure(const Fixture& fixture, Machine& machine, const TimingBudget& budget,
                    const TimedCall& peer) {
  const double turn_seconds = machine.device().is_cpu() ? budget.cpu_turn_seconds : budget.gpu_turn_seconds;
  std::vector<TimedCall> timed_calls;
  for (const auto* calls : {&fixture.passes, &fixture.floors}) {
    for (const Call& call : *calls) {
      const TimedCall once = [&] { return machine.time(call.run); };
      timed_calls.emplace_back([once, turn_seconds] { return time_repeatedly(once, turn_seconds); });
    }
  }
  if (peer) timed_calls.push_back(peer);
  const Medians medians = time_interleaved(timed_calls, budget, turn_seconds);

  auto next = medians.microseconds.begin();
  const auto timings_of = [&next](const std::vector<Call>& calls) {
    std::vector<Timing> timings;
    timings.reserve(calls.size());
    for (const Call& call : calls) timings.push_back({call.name, *next++, call.memory});
    return timings;
  };
  return {.passes = timings_of(fixture.passes),
          .floors = timings_of(fixture.floors),
          .rounds = medians.rounds,
          .work = fixture.work,
          .group_sizes = fixture.group_sizes,
          .note = fixture.note};
}

}  // namespace bench
