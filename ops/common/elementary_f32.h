#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <utility>

#include "ops/common/gelu_logit.h"

// The host's f32 overloads of elementary.h, within 4 ulps for every input.
//
// They call no library, read no table and do not branch, so a plain loop over one vectorises.
// They use no fused multiply-add, so every instruction set gives the same bits. Those whose roundings would
// add up to too much in f32 work in f64.
namespace backreel::detail::elementary {

// First come the argument reductions and polynomials. The coefficients are minimax fits of the relative
// error, and each comment gives the error of the fit. NOLINTBEGIN(modernize-use-std-numbers): a number that
// lies near a named constant must not become it.

// The constant term comes first. Evaluating the terms in pairs halves Horner's dependency chain.
template <class T, class... Higher>
inline T polynomial(T x, T constant, T linear, Higher... higher) {
  const T pair = constant + (linear * x);
  if constexpr (sizeof...(higher) == 0) {
    return pair;
  } else if constexpr (sizeof...(higher) == 1) {
    return pair + (x * x * (higher + ...));
  } else {
    return pair + (x * x * polynomial(x, higher...));
  }
}

// A bitwise select. GCC would copy the code after a ?: into both arms, and then either fail to
// vectorise it or run it on the very values that a bound is there to keep out.
inline float choose(bool condition, float a, float b) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(a) & mask) | (std::bit_cast<uint32_t>(b) & ~mask));
}

// Both let NaN through.
inline float clamp_min(float low, float x) { return choose(x < low, low, x); }
inline float clamp_max(float high, float x) { return choose(x > high, high, x); }

// Adding one of these rounds a small number to an integer, and leaves that in the low bits of the sum.
inline constexpr float kFloatRounder = 0x1.8p23F;
inline constexpr double kDoubleRounder = 0x1.8p52;

// Zero for -127. Only the low nine bits of the exponent count.
inline float power_of_two(int32_t exponent) {
  return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23U);
}

// e^x = (1 + excess) * 2^exponent, to 3e-9, for |x| < 350.
struct ExpParts {
  float excess;
  int32_t exponent;
};

inline ExpParts exp_parts(float x) {
  constexpr float kLn2Head = 0x1.63p-1F;  // So short that its multiples are exact.
  constexpr auto kLn2Tail = static_cast<float>(std::numbers::ln2 - kLn2Head);
  const float rounded = (std::numbers::log2e_v<float> * x) + kFloatRounder;
  const float exponent = rounded - kFloatRounder;
  const float r = x - (exponent * kLn2Head) - (exponent * kLn2Tail);
  const float correction = polynomial(r, 0.49999994F, 0.16666521F, 0.04166839F, 0.008368735F, 0.0013814559F);
  return {r + (r * r * correction),
          static_cast<int32_t>(std::bit_cast<uint32_t>(rounded) - std::bit_cast<uint32_t>(kFloatRounder))};
}

// e^x / kTiny for x <= 0. It is never subnormal, which would lose digits and, on many CPUs, time: below -132
// it goes straight to zero.
inline constexpr float kTiny = 0x1p-64F;

inline float scaled_exp(float x) {
  const ExpParts parts = exp_parts(clamp_min(-132.4F, x));
  return (1 + parts.excess) * power_of_two(parts.exponent + 64);
}

// 2^x, to 2e-9. At the ends of a double's range it goes straight to zero and infinity.
inline double wide_exp2(double x) {
  const double bounded = std::clamp(x, -1023.0, 1024.0);
  const double rounded = bounded + kDoubleRounder;
  const double r = bounded - (rounded - kDoubleRounder);
  return polynomial(r, 1.0, 0.6931472028551, 0.2402264791363, 0.055503324711, 0.009618437357863,
                    0.001339887442229, 0.0001535336187386) *
         std::bit_cast<double>((std::bit_cast<uint64_t>(rounded) + 1023) << 52U);
}

// x = (1 + excess) * 2^exponent exactly, with 1 + excess within a factor sqrt(2) of 1. If x is not positive
// and finite, the exponent is its logarithm.
struct LogParts {
  float excess, exponent;
};

inline LogParts log_parts(float x) {
  using Limits = std::numeric_limits<float>;
  constexpr auto kMin = std::bit_cast<uint32_t>(std::numbers::sqrt2_v<float> / 2);
  const bool subnormal = x < Limits::min();
  const uint32_t above_min = std::bit_cast<uint32_t>(x * choose(subnormal, 0x1p23F, 1)) - kMin;
  const float excess = std::bit_cast<float>(kMin + (above_min & 0x7fffffU)) - 1;
  float exponent = static_cast<float>(static_cast<int32_t>(above_min) >> 23) - choose(subnormal, 23, 0);
  exponent = choose(x < Limits::infinity(), exponent, x);
  exponent = choose(x == 0, -Limits::infinity(), exponent);
  return {excess, choose(x < 0, Limits::quiet_NaN(), exponent)};
}

// To 4e-12, since a power multiplies the error by up to 150.
inline double wide_log2(float x) {
  const LogParts parts = log_parts(x);
  const double s = parts.excess / (2.0 + parts.excess);
  return parts.exponent + (s * polynomial(s * s, 2.88539008179, 0.9617966733365, 0.5770835854911,
                                          0.4116727012157, 0.3407302895051));
}

// sin(angle + pi * phase), to 6e-9, for any float angle >= 0.
//
// It counts in half-turns, with 1/pi in parts of 28 bits. A part times a float is exact, so whole turns
// drop out of each product without error, and a huge angle needs no path of its own.
inline double wide_sine(double angle, double phase) {
  const auto reduced = [angle](double part) {
    constexpr double kEvenRounder = 0x1p53;
    const double half_turns = angle * part;
    return half_turns - (half_turns + kEvenRounder - kEvenRounder);
  };
  const double a = reduced(0x1.45f306cp-2);
  const double b = reduced(0x1.c9c882ap-30);
  const double c = reduced(0x1.4fe13a8p-60);
  const double d = reduced(0x1.f47d4dp-87);
  const double e = reduced(0x1.bb81b6cp-114);
  const double rest = angle * 0x1.4acc9e21c821p-144;
  const double rounded = (a + b) + (c + d) + (e + phase) + kDoubleRounder;
  // The nearest integer goes first, so that the sum cancels before it has to round.
  const double r = phase - (rounded - kDoubleRounder) + a + b + c + d + e + rest;
  const double sine = r * polynomial(r * r, 3.141592636838, -5.167709675228, 2.550069504113, -0.5982405180753,
                                     0.07755680413647);
  const uint64_t sign_if_odd = std::bit_cast<uint64_t>(rounded) << 63U;
  return std::bit_cast<double>(std::bit_cast<uint64_t>(sine) ^ sign_if_odd);
}

// e^(-x^2 / 2).
inline double wide_gaussian(double x) { return wide_exp2(x * x * (-std::numbers::log2e / 2)); }

// How far |x| is from the nearest integer.
inline float fraction(float x) {
  const float magnitude = clamp_max(0x1p23F, std::abs(x));
  return std::abs(magnitude - (magnitude + 0x1p23F - 0x1p23F));
}
// NOLINTEND(modernize-use-std-numbers)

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

// Both from one exponential, in f32. Near its root, the factor 1 - a + e^-a is a series in the distance.
inline std::pair<float, float> silu_and_slope(float x) {
  constexpr double kRoot = 1.2784645427610737;
  constexpr auto kRootHead = static_cast<float>(kRoot);
  constexpr auto kAtHead = static_cast<float>(kRoot * (kRoot - kRootHead));
  const float a = std::abs(x);
  const float scaled = scaled_exp(-a);
  const float small = scaled * kTiny;
  const float d = kRootHead - a;
  const float series = d + polynomial(d, kAtHead, 0.27846454F, 0.13923227F, 0.04641076F, 0.01160269F,
                                      0.00232054F, 0.00038676F);
  const float factor = choose(std::abs(d) < 0.3F, series, 1 - a + small);
  const float left = factor * scaled / (1 + ((2 * small) + (small * small))) * kTiny;
  return {choose(x < 0, x * scaled * kTiny, x) / (1 + small), choose(x < 0, left, 1 - left)};
}

// The last term gives back what the sum with 1 rounded away.
inline float softplus(float x) {
  const float small = exp_of_nonpositive(-std::abs(x));
  const float sum = 1 + small;
  return clamp_min(0, x) + (log(sum) + ((small - (sum - 1)) / sum));
}

inline float exp2_of_product(float x, double factor) { return static_cast<float>(wide_exp2(x * factor)); }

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

inline float gelu_tanh(float x) {
  return static_cast<float>(x / (1 + wide_exp2(GeluLogit::value<double>(x) * -std::numbers::log2e)));
}

// Arranged as silu_gradient is.
inline float gelu_tanh_gradient(float g, float x) {
  constexpr double kRoot = 0.7524614220710163;
  constexpr double kSmallAtRoot = (kRoot * GeluLogit::slope(kRoot)) - 1;
  const double a = clamp_max(40.0F, std::abs(x));
  const double small =
      kSmallAtRoot * wide_exp2((GeluLogit::value(kRoot) - GeluLogit::value(a)) * std::numbers::log2e);
  const double left = small * (1 - (a * GeluLogit::slope(a)) + small) / ((1 + small) * (1 + small));
  return static_cast<float>(g * (x < 0 ? left : 1 - left));
}

}  // namespace backreel::detail::elementary
