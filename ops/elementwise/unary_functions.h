#pragma once

#include <cmath>
#include <numbers>
#include <variant>

#include "core/kernels/convert.h"
#include "ops/common/elementary.h"

// Each function has its `value`, and its `gradient` from the output's gradient g and the tensor it saves.
// Both work on the widened element type. To add one, write it here and list it in UnaryFunction.
namespace backreel::detail::unary {

enum class Saves { nothing, input, output };
enum class Takes { floats, numbers };

template <Saves WhatItSaves, Takes WhatItTakes = Takes::floats>
struct Function {
  static constexpr Saves kSaves = WhatItSaves;
  static constexpr Takes kTakes = WhatItTakes;
};

// Within an ulp. With a GPU's correctly rounded sqrt the kernel would no longer be memory-bound.
template <class T>
BACKREEL_HOST_DEVICE T sqrt_approx(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else
#endif
    return std::sqrt(x);
}

// clang-format off
struct Negate : Function<Saves::nothing, Takes::numbers> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return -x; }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g) const { return -g; }
};

struct Abs : Function<Saves::input, Takes::numbers> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return std::abs(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return g * T((x > 0) - (x < 0)); }
};

struct Square : Function<Saves::input, Takes::numbers> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return x * x; }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return 2 * x * g; }
};

struct Sqrt : Function<Saves::output> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return std::sqrt(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T y) const { return g / (2 * y); }
};

struct Rsqrt : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return 1 / std::sqrt(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return -g * (value(x) / 2) / x; }
};

struct Exp : Function<Saves::output> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::exp(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T y) const { return g * y; }
};

struct Log : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::log(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return g / x; }
};

struct Sin : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::sin(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return g * elementary::cos(x); }
};

struct Cos : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::cos(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return -g * elementary::sin(x); }
};

// These two save the input, since near 1 a 16-bit output has lost the digits that the gradient needs.
struct Tanh : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::tanh(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const {
    return g * 4 * elementary::logistic_slope(2 * x);
  }
};

struct Sigmoid : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::logistic(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return g * elementary::logistic_slope(x); }
};

struct Relu : Function<Saves::output, Takes::numbers> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return x <= 0 ? 0 : x; }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T y) const { return y <= 0 ? 0 : g; }
};

// It saves the output, which the next GEMM saves anyway. The square root recovers the input.
struct SquaredRelu : Function<Saves::output> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return x <= 0 ? 0 : x * x; }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T y) const {
    return y == 0 ? 0 : 2 * sqrt_approx(y) * g;
  }
};

struct Silu : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::silu(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return elementary::silu_gradient(g, x); }
};

struct Gelu : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::gelu(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return elementary::gelu_gradient(g, x); }
};

struct GeluTanh : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::gelu_tanh(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return elementary::gelu_tanh_gradient(g, x); }
};

struct Softplus : Function<Saves::input> {
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::softplus(x); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return g * elementary::logistic(x); }
};

// The base is never rounded to f32, since x would multiply that error. Below f64 its logarithm must be finite
// and not 0.
struct Exponential : Function<Saves::input> {
  double base, log2_base;
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const {
    return std::is_same_v<T, double> ? T(std::pow(base, double{x})) : elementary::exp2_of_product(x, log2_base);
  }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const {
    return base == 0 && x >= 0 ? 0 : g * (value(x) * T(log2_base * std::numbers::ln2));
  }
};

struct Power : Function<Saves::input> {
  double exponent;
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return elementary::pow(x, T(exponent)); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const {
    return exponent == 0 ? 0 : elementary::times_power(g * T(exponent), x, T(exponent - 1));
  }
};

struct Clamp : Function<Saves::input, Takes::numbers> {
  double low, high;
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const {
    return std::min(std::max(x, convert<T>(low)), convert<T>(high));
  }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return value(x) == x ? g : 0; }
};

// Arithmetic with a scalar. Adding -0 changes nothing, not even the sign of a zero.
struct ScaleAndShift : Function<Saves::nothing, Takes::numbers> {
  double scale = 1, shift = -0.0;
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return (x * T(scale)) + T(shift); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g) const { return g * T(scale); }
};

struct DivideBy : Function<Saves::nothing> {
  double divisor;
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return x / T(divisor); }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g) const { return g / T(divisor); }
};

struct DivideInto : Function<Saves::input> {
  double dividend;
  template <class T> BACKREEL_HOST_DEVICE T value(T x) const { return T(dividend) / x; }
  template <class T> BACKREEL_HOST_DEVICE T gradient(T g, T x) const { return -g * (value(x) / x); }
};
// clang-format on

using UnaryFunction =
    std::variant<Negate, Abs, Square, Sqrt, Rsqrt, Exp, Log, Sin, Cos, Tanh, Sigmoid, Relu, SquaredRelu, Silu,
                 Gelu, GeluTanh, Softplus, Exponential, Power, Clamp, ScaleAndShift, DivideBy, DivideInto>;

}  // namespace backreel::detail::unary
