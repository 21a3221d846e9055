#include <backreel/random.h>

#include <mutex>

#include "apply.h"
#include "generator.h"
#include "new_tensor.h"

namespace backreel {
namespace detail {
namespace {

constinit std::mutex generator_mutex;
constinit GeneratorState generator;

RandomFill next_draw(const Tensor& out) {
  const std::scoped_lock lock(generator_mutex);
  const RandomFill fill{
      .dtype = out.dtype(), .out = out.raw_data(), .elements = out.numel(), .state = generator};
  ++generator.draw;
  return fill;
}

template <class Distribution>
void draw(Device device, const Distribution& distribution) {
  for_each_index(device, divide_up(distribution.elements, RandomFill::kBlockSize), distribution);
}

template <class Distribution>
Tensor random_floats(const Checks& check, const Shape& shape, const Options& options) {
  Tensor result = new_tensor(check, shape, options);
  check.floating("the result", result);
  draw(options.device, Distribution{next_draw(result)});
  return result;
}

}  // namespace

GeneratorState generator_state() {
  const std::scoped_lock lock(generator_mutex);
  return generator;
}

void set_generator_state(GeneratorState state) {
  const std::scoped_lock lock(generator_mutex);
  generator = state;
}

}  // namespace detail

using namespace detail;

void manual_seed(uint64_t seed) { set_generator_state({.seed = seed}); }

Tensor rand(const Shape& shape, const Options& options) {
  return random_floats<Uniform>(Checks("rand"), shape, options);
}

Tensor randn(const Shape& shape, const Options& options) {
  return random_floats<Normal>(Checks("randn"), shape, options);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const Options& options) {
  constexpr Checks check("randint");
  check.that(low < high, "low must be below high, but they are ", low, " and ", high);
  Tensor result = new_tensor(check, shape, options, i64);
  check_integer_range(check, result, low, high - 1);
  const auto start = static_cast<uint64_t>(low);
  draw(options.device, UniformIntegers{next_draw(result), start, static_cast<uint64_t>(high) - start});
  return result;
}

}  // namespace backreel
