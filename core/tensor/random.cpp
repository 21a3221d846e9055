#include <backreel/random.h>

#include <mutex>
#include <utility>

#include "core/profiler/span.h"
#include "core/runtime/capture.h"
#include "core/tensor/apply.h"
#include "core/tensor/generator.h"
#include "core/tensor/new_tensor.h"
#include "core/util/fork.h"

namespace backreel {
namespace detail {
namespace {

constinit ForkSafeMutex generator_mutex;
constinit GeneratorState generator;
constinit thread_local DrawLog* innermost_log = nullptr;

Draw take_from_generator() {
  Capture* capture = Capture::in_progress();
  return capture != nullptr ? capture->next_draw() : Draw{take_draws(1)};
}

RandomFill next_draw(const Checks& check, const Tensor& out) {
  if (const Capture* capture = Capture::in_progress()) {
    check.that(out.device() == capture->device(), "a replay repeats only what is done on ", capture->device(),
               ", so the numbers must be drawn there, but the result is ", about(out));
  }
  const Draw next = innermost_log != nullptr ? innermost_log->next() : take_from_generator();
  return {.dtype = out.dtype(), .out = out.raw_data(), .elements = out.numel(), .draw = next};
}

template <class Distribution>
void draw(Device device, const Distribution& distribution) {
  for_each_index(device, divide_up(distribution.elements, RandomFill::kBlockSize), distribution);
}

template <class Distribution>
Tensor random_floats(const Checks& check, const Shape& shape, const Options& options) {
  const Span span(check.op());
  Tensor result = new_tensor(check, shape, options);
  check.floating("the result", result);
  draw(options.device, Distribution{next_draw(check, result)});
  return result;
}

}  // namespace

GeneratorState generator_state() {
  const std::scoped_lock lock(generator_mutex);
  return generator;
}

void set_generator_state(GeneratorState state) {
  if (innermost_log != nullptr && innermost_log->repeats()) return;
  const std::scoped_lock lock(generator_mutex);
  generator = state;
}

GeneratorState take_draws(uint64_t count) {
  const std::scoped_lock lock(generator_mutex);
  return std::exchange(generator, {generator.seed, generator.draw + count});
}

DrawLog::DrawLog(const std::vector<Draw>* to_repeat)
    : as_innermost_(innermost_log, this), to_repeat_(to_repeat) {}

Draw DrawLog::next() {
  if (!repeats()) return draws_.emplace_back(take_from_generator());
  return draws_.emplace_back(draws_.size() < to_repeat_->size() ? (*to_repeat_)[draws_.size()] : Draw{});
}

}  // namespace detail

using namespace detail;

void manual_seed(uint64_t seed) {
  refuse_setting_in_capture("manual_seed");
  set_generator_state({.seed = seed});
}

Tensor rand(const Shape& shape, const Options& options) {
  return random_floats<Uniform>(Checks("rand"), shape, options);
}

Tensor randn(const Shape& shape, const Options& options) {
  return random_floats<Normal>(Checks("randn"), shape, options);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const Options& options) {
  constexpr Checks check("randint");
  const Span span(check.op());
  check.that(low < high, "low must be below high, but they are ", low, " and ", high);
  Tensor result = new_tensor(check, shape, options, i64);
  check_integer_range(check, result, low, high - 1);
  notify_scalars(low, high);
  const auto start = static_cast<uint64_t>(low);
  draw(options.device, UniformIntegers{next_draw(check, result), start, static_cast<uint64_t>(high) - start});
  return result;
}

}  // namespace backreel
