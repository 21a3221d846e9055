#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

// The argument reductions and polynomials behind elementary_f32.h. The coefficients are minimax fits of the
// relative error, and each comment gives the error of the fit.
// NOLINTBEGIN(modernize-use-std-numbers): a number that lies near a named constant must not become it.
namespace backreel::detail::elementary {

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

}  // namespace backreel::detail::elementary
// NOLINTEND(modernize-use-std-numbers)
