#pragma once

#include <limits>

#include "cuda/nearest/bound.h"

// The error bounds of the second filter, which sums in f32 and in any order. They are derived in
// docs/internals/exact-nearest.md.
namespace backreel::detail::gpu::nearest {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Holds a value that ranks one query's points as their exact distances do. NaN counts as infinity.
struct Interval {
  float lower, upper;
};

BACKREEL_HOST_DEVICE float summing_error(int features) { return 0x1p-23F * static_cast<float>(features + 8); }

// From the sum of (y - x)^2.
BACKREEL_HOST_DEVICE Interval euclidean_interval(float sum, int features) {
  if (is_nan(sum)) return {kInfinity, kInfinity};
  const float error = summing_error(features);
  return {fmaf(fminf(sum, std::numeric_limits<float>::max()), 1 - error, -0x1p-120F),
          fmaf(sum, 1 + error, 0x1p-120F)};
}

// From the sum of x y for an inner product, and of (y |x| / |y| - x)^2 for a cosine.
BACKREEL_HOST_DEVICE Interval angular_interval(MetricId metric, float sum, float x_norm, float y_norm,
                                               int features) {
  // Here nothing overflows, and what underflows is too small to matter.
  const auto is_moderate = [](float norm) { return norm >= 0x1p-30F && norm <= 0x1p30F; };
  if (!is_moderate(x_norm) || !is_moderate(y_norm))
    return {is_nan(y_norm) ? kInfinity : -kInfinity, kInfinity};
  if (metric == MetricId::inner_product) {
    const float error = summing_error(features) * x_norm * y_norm;
    return {-sum - error, -sum + error};
  }
  const float error = (summing_error(features) * sum) + (0x1p-20F * x_norm * fast_sqrt(sum)) +
                      (0x1p-46F * static_cast<float>(features + 64) * x_norm * x_norm);
  return {sum - error, sum + error};
}

}  // namespace backreel::detail::gpu::nearest
