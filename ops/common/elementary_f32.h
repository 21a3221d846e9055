#pragma once

#include "ops/common/elementary_parts.h"

// The host's f32 overloads of elementary.h, within 4 ulps for every input.
//
// They call no library, read no table and do not branch, so a plain loop over one vectorises.
// They use no fused multiply-add, so every instruction set gives the same bits. Those whose roundings would
// add up to too much in f32 work in f64.
namespace backreel::detail::elementary {

// The scale comes in two halves, as one float cannot hold it near overflow or for a subnormal result.
inline float exp(float x) {
  const ExpParts parts = exp_parts(clamp_max(89.0F, clamp_min(-176.0F, x)));
  const int32_t half = parts.exponent >> 1;
  return (1 + parts.excess) * power_of_two(half) * power_of_two(parts.exponent - half);
}

inline float exp_of_nonpositive(float x) { return scaled_exp(x) * kTiny; }

// log(1 + f) = 2 atanh(s), arranged as a small correction to f, which is exact. The fit is good to 8e-10.
inline float log(float x) {
  const LogParts parts = log_parts(x);
  const float f = parts.excess;
  const float s = f / (2 + f);
  const float correction = s * s * polynomial(s * s, 0.66666776F, 0.3997757F, 0.2987105F);
  return (std::numbers::ln2_v<float> * parts.exponent) + (f - (s * (f - correction)));
}

// The factor is applied in f64, before the power can overflow a float. The special cases are those of C.
inline float times_power(float factor, float x, float y) {
  using Limits = std::numeric_limits<float>;
  // A negative x brings a sign for an odd y. For a fractional y it brings NaN, unless it is -0 or -infinity.
  const float sign = choose(fraction(y / 2) == 0.5F, std::copysign(1.0F, x), 1);
  const float if_negative = choose(fraction(y) == 0, sign, Limits::quiet_NaN());
  const float unit = choose(x < 0, choose(x == -Limits::infinity(), sign, if_negative), sign);
  // Neither 0 * infinity nor 0 * NaN may spoil a power that is 1.
  const float magnitude = choose(y == 0, 1, std::abs(x));
  const float exponent = choose(magnitude == 1, 0, y);
  return static_cast<float>(factor * unit * wide_exp2(exponent * wide_log2(magnitude)));
}

inline float pow(float x, float y) { return times_power(1, x, y); }

inline float sin(float x) { return std::copysign(1.0F, x) * static_cast<float>(wide_sine(std::abs(x), 0)); }

inline float cos(float x) { return static_cast<float>(wide_sine(std::abs(x), 0.5)); }

// From e^2x - 1, which keeps the digits of a small x.
inline float tanh(float x) {
  const ExpParts parts = exp_parts(2 * clamp_max(10.0F, std::abs(x)));
  const float scale = power_of_two(parts.exponent);
  const float expm1 = (scale * parts.excess) + (scale - 1);
  return std::copysign(expm1 / (expm1 + 2), x);
}

// The factor is applied before the result can become subnormal.
inline float times_logistic(float factor, float x) {
  const float scaled = scaled_exp(-std::abs(x));
  return choose(x < 0, factor * scaled * kTiny, factor) / (1 + (scaled * kTiny));
}

inline float logistic(float x) { return times_logistic(1, x); }

inline float silu(float x) { return times_logistic(x, x); }

inline float logistic_slope(float x) {
  const float small = exp_of_nonpositive(-std::abs(x));
  return small / (1 + (small * (2 + small)));
}

// The derivatives at x and -x add up to 1. The exponential is taken relative to the derivative's root, to be
// exact where the terms cancel.
inline float silu_gradient(float g, float x) {
  constexpr double kRoot = 1.2784645427610737;  // e^-kRoot = kRoot - 1.
  const double a = std::abs(x);
  const double small = (kRoot - 1) * wide_exp2((kRoot - a) * std::numbers::log2e);
  const double left = small * (1 - a + small) / ((1 + small) * (1 + small));
  return static_cast<float>(g * (x < 0 ? left : 1 - left));
}

// The normal distribution's tail is a Gaussian times a ratio, fitted to 7e-9 until the result underflows.
inline float gelu(float x) {
  const double a = clamp_max(40.0F, std::abs(x));
  const double tail =
      wide_gaussian(a) *
      polynomial(a, 0.5, 0.4385777241405, 0.183418120159, 0.04068716521358, 0.004121988820273) /
      polynomial(a, 1.0, 1.675040310719, 1.20332089965, 0.4699466656405, 0.1019938414798, 0.01033217944323);
  return static_cast<float>(x * (x < 0 ? tail : 1 - tail));
}

// The same, to 9e-9, with the derivative's root as a factor so that nothing cancels.
inline float gelu_gradient(float g, float x) {
  constexpr double kRoot = 0.7517915246935645;
  const double a = std::abs(x);
  const double left =
      wide_gaussian(a) * (kRoot - a) *
      polynomial(a, 0.6650779951314, 0.7531147542355, 0.3774186648276, 0.0954311363754, 0.01039414332244) /
      polynomial(a, 1.0, 1.397983355507, 0.7921140769625, 0.2196303296598, 0.02605410421203);
  return static_cast<float>(g * (x < 0 ? left : 1 - left));
}

}  // namespace backreel::detail::elementary
