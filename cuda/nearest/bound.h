#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "cuda/nearest/packing.h"
#include "ops/nearest/nearest_params.h"

namespace backreel::detail::gpu::nearest {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The GPU's exact square root is a subroutine, and its approximate one is good to 2^-22.
BACKREEL_HOST_DEVICE float fast_sqrt(float value) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::sqrt(value);
#endif
}

// The filter's error bound, as derived in docs/internals/exact-nearest.md. A score is the tensor cores'
// estimate of a squared distance, and all lengths are those of packed rows.
struct ErrorBound {
  float rounding;      // Of a row, relative to its length.
  float underflow;     // Of a row, whatever its length.
  float accumulation;  // Of a score, relative to the size of its terms.
  float min_terms;     // Added to that size: 1 for subnormal factors, and 1 for the rounding of a cosine.

  // Each has some slack, which covers the rounding of the sums below.
  static ErrorBound for_features(int64_t features, MetricId metric = MetricId::euclidean) {
    return {.rounding = 0x1.04p-11F,
            .underflow = 0x1p-24F * std::sqrt(static_cast<float>(features)),
            .accumulation = 0x1p-20F * static_cast<float>(packed_slices(features) + 2) * 4 / 3,
            .min_terms = metric == MetricId::cosine ? 2.0F : 1.0F};
  }

  // How far packing can move a row.
  BACKREEL_HOST_DEVICE float packing_error(float length) const { return fmaf(rounding, length, underflow); }

  // How far a score can be from the squared distance of two packed rows.
  BACKREEL_HOST_DEVICE float score_error(float query_length, float point_length) const {
    const float both = query_length + point_length;
    return accumulation * fmaf(both, both, min_terms);
  }

  // If some point has this score, neither it nor the true winner is farther from the query than this.
  BACKREEL_HOST_DEVICE float max_distance(float score, float query_length) const {
    const float error = accumulation * fmaf(8 * query_length, query_length, min_terms);
    const float scored_distance = fast_sqrt((score + error) * fmaf(4, accumulation, 1));
    return fmaf(4, packing_error(query_length), scored_distance) * fmaf(4, rounding, 1);
  }

  // If some point has this score, the true winner's is below the threshold. No point is longer than `radius`.
  BACKREEL_HOST_DEVICE float threshold(float score, float query_length, float radius) const {
    const float distance = max_distance(score, query_length);
    const float point_length = fminf(query_length + distance, radius);
    const float query_error = packing_error(query_length);
    const float point_error = packing_error(point_length);
    const float cross_terms = fmaf(fminf(distance, point_length), query_error,
                                   (distance + query_error + point_error) * point_error);
    return score + fmaf(4, cross_terms, 2 * score_error(query_length, point_length));
  }

  // Whether the points that were excluded, as too long to pack, are sure to lose.
  BACKREEL_HOST_DEVICE bool rules_out_excluded(float score, float query_length) const {
    return query_length + max_distance(score, query_length) < 0.99F * kMaxPackedLength;
  }

  // Every point within this distance of the query scores less.
  BACKREEL_HOST_DEVICE float enclosing_threshold(float distance, float query_length) const {
    return fmaf(distance, distance, score_error(query_length, query_length + distance));
  }

  // How far an inner product's score can be from that of the rows before packing.
  BACKREEL_HOST_DEVICE float product_error(float query_length, float radius) const {
    const float point_error = packing_error(radius);
    const float packing =
        fmaf(query_length, point_error, packing_error(query_length) * (radius + point_error));
    return (2 * packing) + (4 * accumulation * query_length * radius) + (0x1p-18F * kProductOffset);
  }
};

// Whether of two squared distances, each summed in f32 in any order, the first is surely the smaller.
BACKREEL_HOST_DEVICE bool is_surely_less(float first, float second, int features) {
  return fmaf(first, 1 + (0x1p-22F * static_cast<float>(features + 4)), 0x1p-120F) < second;
}

}  // namespace backreel::detail::gpu::nearest
