#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <string>
#include <vector>

#include "tests/support/testing.h"

// The CPU's f32 functions are the library's own. Its f64 ones, which judge them here, are the C library's.
namespace backreel::testing {
namespace {

using Limits = std::numeric_limits<float>;
using UnaryOp = std::function<Tensor(const Tensor&)>;

constexpr float kPi = std::numbers::pi_v<float>;

// clang-format off
constexpr std::array kHardSizes = std::to_array<float>({
    0, 1, 2, Limits::denorm_min(), Limits::min(), Limits::max(), Limits::infinity(), Limits::quiet_NaN(),
    0x1.62e42ep6F, 0x1.62e43p6F, 0x1.9fe368p6F,  // Where exp overflows, and where it reaches zero.
    0x1.474974p0F, 0x1.80ead2p-1F, 0x1.8142a0p-1F,  // The roots of the derivatives of silu and the gelus.
    kPi / 2, kPi, 0x1.f9cbe2p7F, 0x1.47d0fep34F, 0x1.f37c8ap95F, 0x1.f37c8ap96F,  // Near k pi / 2.
});
// clang-format on

// Every binade, then more of the range where the functions bend and underflow, and of the neighbours of 1.
Tensor hard_inputs() {
  std::vector<double> sizes(kHardSizes.begin(), kHardSizes.end());
  const auto add_range = [&](float low, float high, uint32_t count) {
    const auto first = std::bit_cast<uint32_t>(low);
    const uint32_t step = (std::bit_cast<uint32_t>(high) - first) / count;
    for (uint32_t i = 0; i < count; ++i) sizes.push_back(std::bit_cast<float>(first + (i * step)));
  };
  add_range(0, Limits::max(), 10007);
  add_range(0.01F, 200, 10007);
  add_range(0.9999F, 1.0001F, 101);
  const Tensor positive = floats(sizes, {std::ssize(sizes)}, Device::cpu());
  return cat({positive, -positive}, 0);
}

double ulps_between(double actual, double exact) {
  if (std::isnan(actual) || std::isnan(exact)) return std::isnan(actual) && std::isnan(exact) ? 0 : kInf;
  if (actual == static_cast<float>(exact)) return 0;
  const int binade = std::clamp(std::ilogb(exact), Limits::min_exponent - 1, Limits::max_exponent - 1);
  return std::abs(actual - exact) / std::ldexp(Limits::epsilon(), binade);
}

void expect_within_4_ulps(const Tensor& x, const Tensor& actual, const Tensor& exact) {
  std::vector<double> errors = actual.to_vector<double>();
  std::ranges::transform(errors, exact.to_vector<double>(), errors.begin(), ulps_between);
  const auto worst = std::ranges::max_element(errors);
  const auto input = x.select(0, worst - errors.begin()).item<double>();
  INFO("at ", input);
  CHECK(*worst <= 4);
}

void expect_accurate(const std::string& name, const UnaryOp& op, const Tensor& x) {
  INFO(name);
  const Tensor narrow = leaf(x);
  const Tensor wide = leaf(x.to(f64));
  const Tensor actual = op(narrow);
  const Tensor exact = op(wide);
  expect_within_4_ulps(x, actual, exact);
  INFO("the gradient");
  sum(actual).backward();
  sum(exact).backward();
  expect_within_4_ulps(x, narrow.grad(), wide.grad());
}

CPU_TEST("elementary functions: f32 values and gradients are within 4 ulps") {
  const Tensor x = hard_inputs();
  expect_accurate("exp", exp, x);
  expect_accurate("log", log, x);
  expect_accurate("sin", sin, x);
  expect_accurate("cos", cos, x);
  expect_accurate("tanh", tanh, x);
  expect_accurate("sigmoid", sigmoid, x);
  expect_accurate("silu", silu, x);
  expect_accurate("gelu", gelu, x);
  expect_accurate("gelu_tanh", gelu_tanh, x);
  expect_accurate("softplus", softplus, x);
  expect_accurate("rsqrt", rsqrt, x);
  expect_accurate("swiglu", [](const Tensor& gate) { return swiglu(gate, ones_like(gate)); }, x);
  expect_accurate("0.3^x", [](const Tensor& exponent) { return pow(0.3, exponent); }, x);
}

CPU_TEST("elementary functions: f32 powers are within 4 ulps, with the special cases of C") {
  const Tensor x = hard_inputs();
  for (const double y :
       {0.0, 1.0, 2.0, 3.0, -1.0, 0.5, -2.5, 255.0, 0x1p22 + 0.5, 0x1p23 + 1, kInf, -kInf, kNan}) {
    expect_accurate("pow to " + printed(y), [y](const Tensor& base) { return pow(base, y); }, x);
  }
}

CPU_TEST("elementary functions: zeros keep their signs, and exact results are exact") {
  const Tensor zeros = floats({0.0, -0.0}, {2}, device);
  for (const Tensor& odd : {sin(zeros), tanh(zeros), silu(zeros), gelu(zeros), pow(zeros, 3)}) {
    expect_same_bits(odd, zeros);
  }
  expect_same_bits(pow(zeros, 0.5), abs(zeros));
  expect_values(cat({exp(zeros), cos(zeros), sigmoid(zeros), log(zeros + 1)}, 0),
                {1, 1, 1, 1, 0.5, 0.5, 0, 0});
  const Tensor whole = arange(256).to(f32) - 128;
  expect_exact(pow(whole, 3), whole * whole * whole);
  expect_exact(pow(square(whole), 0.5), abs(whole));
}

// Beside a score of 0 the subtraction of the maximum is exact, which leaves the error of exp.
CPU_TEST("elementary functions: softmax keeps the digits of tiny probabilities") {
  const Tensor x = -abs(hard_inputs());
  const Tensor scores = cat({x.reshape({-1, 1}), zeros({x.numel(), 1})}, 1);
  expect_within_4_ulps(x, softmax(scores, 1).select(1, 0), softmax(scores.to(f64), 1).select(1, 0));
}

}  // namespace
}  // namespace backreel::testing
