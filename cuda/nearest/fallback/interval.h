#pragma once

#include <cmath>

#include "cuda/nearest/bound.h"

// The error bound of the second filter, as derived in docs/internals/exact-nearest.md.
namespace backreel::detail::gpu::nearest {

// Holds an exact distance that is rounded to f32, with NaN as infinity.
struct alignas(8) Interval {
  float lower, upper;
};

struct Norm {
  double value, inverse;

  BACKREEL_HOST_DEVICE static Norm of(double value) { return {value, 1 / value}; }
};

// From x . y and the norms, summed in f64 in any order.
BACKREEL_HOST_DEVICE Interval interval_around(MetricId metric, double xy, Norm x, Norm y, int features) {
  double estimate = -xy;
  double terms = x.value * y.value;
  if (metric == MetricId::euclidean) {
    estimate = fma(x.value, x.value, fma(y.value, y.value, -2 * xy));
    terms = (x.value + y.value) * (x.value + y.value);
  } else if (metric == MetricId::cosine) {
    estimate = x.value == 0 || y.value == 0 ? 1 : 1 - (xy * x.inverse * y.inverse);
    terms = 2;
  }
  const double error = std::isfinite(estimate) ? 0x1p-51 * (features + 8) * terms : 0;
  // fminf drops a NaN.
  return {fminf(static_cast<float>(estimate - error), kInfinity),
          fminf(static_cast<float>(estimate + error), kInfinity)};
}

}  // namespace backreel::detail::gpu::nearest
