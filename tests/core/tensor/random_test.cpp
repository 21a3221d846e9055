#include <cmath>

#include "core/kernels/philox.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

double average(const Tensor& x) { return mean(x.to(f64)).item<double>(); }

// The known-answer vectors that Random123 publishes for Philox4x32-10.
CPU_TEST("random: the generator is Philox") {
  using detail::philox;
  using Block = detail::PhiloxBlock;
  CHECK(philox(0, 0, 0) == Block{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(philox(~0ULL, ~0ULL, ~0ULL) == Block{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
}

DEVICE_TEST("random: a seed fixes the stream, on every device and in every float type") {
  const auto draws = [](uint64_t seed, Device where, DType dtype) {
    manual_seed(seed);
    const Options options{.dtype = dtype, .device = where};
    return cat({randn({1001}, options), rand({1001}, options), randint(-9, 9, {1001}, options)}, 0);
  };
  const Tensor expected = draws(5, Device::cpu(), f64);
  for (const DType dtype : kFloats) {
    expect_same_bits(draws(5, device, dtype), draws(5, device, dtype));
    assert_close(draws(5, device, dtype), expected, {.atol = 1e-5});
  }
  CHECK(error_ratio(draws(6, device, f64), expected) > 1);
  CHECK(error_ratio(normal({1000}, device), normal({1000}, device)) > 1);
}

// The bounds are about five standard errors.
DEVICE_TEST("random: the distributions have the right shape") {
  const Options here{.device = device};
  const Tensor gaussian = randn({250000}, here);
  CHECK(std::abs(average(gaussian)) < 0.01);
  CHECK(std::abs(average(square(gaussian)) - 1) < 0.015);
  CHECK(std::abs(average(gaussian > 2) - 0.02275) < 0.0015);
  CHECK(std::abs(average(gaussian.slice(0, 1, 250000) * gaussian.slice(0, 0, -1))) < 0.01);
  CHECK(std::abs(average(rand({250000}, here) < 0.3) - 0.3) < 0.005);

  const Tensor dice = randint(-2, 4, {250000}, here);
  CHECK(dice.dtype() == i64);
  for (int face = -2; face < 4; ++face) CHECK(std::abs(average(dice == face) - (1.0 / 6)) < 0.004);
  CHECK(average((dice < -2) | (dice >= 4)) == 0);
}

DEVICE_TEST("random: rand stays below 1 in every float type") {
  for (const DType dtype : kFloats) {
    const Tensor x = rand({100000}, {.dtype = dtype, .device = device});
    CHECK(min(x).item<double>() >= 0);
    CHECK(max(x).item<double>() < 1);
  }
}

CPU_TEST("random: bad arguments are refused") {
  EXPECT_ERROR(randint(3, 3, {1}), "randint: low must be below high, but they are 3 and 3");
  EXPECT_ERROR(randint(0, 300, {1}, {.dtype = u8}), "randint: u8 cannot hold 299");
  EXPECT_ERROR(randn({1}, {.dtype = i32}), "randn: the result must be f16, bf16, f32 or f64");
}

}  // namespace
}  // namespace backreel::testing
