#pragma once

#include <cmath>
#include <numbers>
#include <utility>

#include "core/kernels/host_device.h"
#include "ops/common/gelu_logit.h"

#ifndef __CUDA_ARCH__
#include "ops/common/elementary_f32.h"
#endif

// Exp and its relatives, for the kernels. These definitions serve f64 and the GPU. On the host, f32 has
// overloads that vectorise, which the standard library's functions do not.
namespace backreel::detail::elementary {

// clang-format off
template <class T> BACKREEL_HOST_DEVICE T exp(T x) { return std::exp(x); }
template <class T> BACKREEL_HOST_DEVICE T exp_of_nonpositive(T x) { return std::exp(x); }
template <class T> BACKREEL_HOST_DEVICE T log(T x) { return std::log(x); }
template <class T> BACKREEL_HOST_DEVICE T pow(T x, T y) { return std::pow(x, y); }
template <class T> BACKREEL_HOST_DEVICE T sin(T x) { return std::sin(x); }
template <class T> BACKREEL_HOST_DEVICE T cos(T x) { return std::cos(x); }
template <class T> BACKREEL_HOST_DEVICE T tanh(T x) { return std::tanh(x); }
// clang-format on

template <class T>
BACKREEL_HOST_DEVICE T times_power(T factor, T x, T y) {
  return factor * std::pow(x, y);
}

template <class T>
BACKREEL_HOST_DEVICE T logistic(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class T>
BACKREEL_HOST_DEVICE T logistic_slope(T x) {
  const T small = std::exp(-std::abs(x));
  return small / ((1 + small) * (1 + small));
}

template <class T>
BACKREEL_HOST_DEVICE T silu(T x) {
  return x * logistic(x);
}

template <class T>
BACKREEL_HOST_DEVICE T silu_gradient(T g, T x) {
  const T gate = logistic(x);
  return g * gate * (1 + (x * (1 - gate)));
}

template <class T>
BACKREEL_HOST_DEVICE std::pair<T, T> silu_and_slope(T x) {
  const T gate = logistic(x);
  return {x * gate, gate * (1 + (x * (1 - gate)))};
}

template <class T>
BACKREEL_HOST_DEVICE T softplus(T x) {
  return (x < 0 ? 0 : x) + std::log1p(std::exp(-std::abs(x)));
}

// 2^(x * factor). The product is in f64, as its rounding error grows in the result.
template <class T>
BACKREEL_HOST_DEVICE T exp2_of_product(T x, double factor) {
  return static_cast<T>(std::exp2(x * factor));
}

template <class T>
BACKREEL_HOST_DEVICE T normal_cdf(T x) {
  return std::erfc(-x * (std::numbers::sqrt2_v<T> / 2)) / 2;
}

template <class T>
BACKREEL_HOST_DEVICE T gelu(T x) {
  return x * normal_cdf(x);
}

template <class T>
BACKREEL_HOST_DEVICE T gelu_gradient(T g, T x) {
  const T density = std::exp(-x * x / 2) * (std::numbers::inv_sqrtpi_v<T> / std::numbers::sqrt2_v<T>);
  return g * (normal_cdf(x) + (x * density));
}

// (1 + tanh(u)) / 2 is logistic(2u), in which nothing cancels.
template <class T>
BACKREEL_HOST_DEVICE T gelu_tanh(T x) {
  return x * logistic(GeluLogit::value(x));
}

// The slope is 0 or 1 long before the bound, which keeps the cubic finite.
template <class T>
BACKREEL_HOST_DEVICE T gelu_tanh_gradient(T g, T x) {
  const T bounded = std::abs(x) > 40 ? std::copysign(T{40}, x) : x;
  const T logit = GeluLogit::value(bounded);
  return g * (logistic(logit) + (bounded * GeluLogit::slope(bounded) * logistic_slope(logit)));
}

}  // namespace backreel::detail::elementary
