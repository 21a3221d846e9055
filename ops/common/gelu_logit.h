#pragma once

#include <numbers>

#include "core/kernels/host_device.h"

namespace backreel::detail::elementary {

// The tanh form of gelu is x times the logistic function of this cubic (Hendrycks and Gimpel, 2016).
struct GeluLogit {
  static constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double kCubic = 0.044715 * kLinear;

  template <class T>
  static BACKREEL_HOST_DEVICE constexpr T value(T x) {
    return x * (T(kLinear) + (T(kCubic) * x * x));
  }
  template <class T>
  static BACKREEL_HOST_DEVICE constexpr T slope(T x) {
    return T(kLinear) + (T(3 * kCubic) * x * x);
  }
};

}  // namespace backreel::detail::elementary
