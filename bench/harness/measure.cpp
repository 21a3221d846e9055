#include "bench/harness/measure.h"

#include <numeric>

#include "bench/harness/draws.h"

namespace bench {
namespace {

constexpr std::int64_t kEnoughRounds = 201;

// A call leaves the chip's clock and caches to the next one, so no contender should always follow another.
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

Medians time_in_turns(const std::vector<Contender>& contenders, const Effort& effort, double turn_seconds) {
  for (const Contender& contender : contenders) contender();

  Medians medians;
  std::vector<std::vector<double>> samples(contenders.size());
  double seconds = 0;
  while (medians.rounds < effort.least_rounds ||
         (medians.rounds < kEnoughRounds && seconds < effort.enough_seconds)) {
    for (const std::int64_t i : draw_order(std::ssize(contenders))) {
      seconds += std::max(samples[i].emplace_back(contenders[i]()) / 1e6, turn_seconds);
    }
    ++medians.rounds;
  }
  for (std::vector<double>& times : samples) medians.microseconds.push_back(median_of(times));
  return medians;
}

double time_repeatedly(const Contender& call, double seconds) {
  // A call too short for the clock must still bring the end nearer.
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

Measurement measure(const GradcheckRunner& trial, Machine& machine, const Effort& effort,
                    const Contender& peer) {
  const double turn_seconds = machine.device().is_cpu() ? effort.cpu_turn_seconds : 0;
  std::vector<Contender> contenders;
  for (const auto* calls : {&trial.passes, &trial.floors}) {
    for (const Call& call : *calls) {
      const Contender once = [&] { return machine.time(call.run); };
      contenders.emplace_back([once, turn_seconds] { return time_repeatedly(once, turn_seconds); });
    }
  }
  if (peer) contenders.push_back(peer);
  const Medians medians = time_in_turns(contenders, effort, turn_seconds);

  auto next = medians.microseconds.begin();
  const auto timings_of = [&next](const std::vector<Call>& calls) {
    std::vector<Timing> timings;
    timings.reserve(calls.size());
    for (const Call& call : calls) timings.push_back({call.name, *next++, call.memory});
    return timings;
  };
  return {.passes = timings_of(trial.passes),
          .floors = timings_of(trial.floors),
          .rounds = medians.rounds,
          .work = trial.work,
          .group_sizes = trial.group_sizes,
          .note = trial.note};
}

}  // namespace bench
