#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "ops/nearest/nearest_params.h"

// The error bound by which the CPU's filter rules out points. docs/internals/cpu.md has the proof.
namespace backreel::detail::cpu {

// What the bound needs to know of a query.
struct QueryTerms {
  int32_t square = 0;             // The packed row's squared length.
  double factor = 0, offset = 0;  // By inner product, a score is about (distance + offset) * factor.
};

struct IntegerBound {
  // Packed rows lie in a ball of this radius, so that coordinates fit in 16 bits and scores in 32.
  static constexpr double kRadius = 32000;
  // With scales and norms in this range, and scaled lengths up to kMaxLength, no distance can overflow.
  static constexpr double kMin = 1e-100, kMax = 1e100, kMaxLength = 1e30;

  // The scores of rows that are packed as zeros.
  static constexpr int32_t kUnbounded = std::numeric_limits<int32_t>::min();  // Passes every threshold.
  static constexpr int32_t kPadding = std::numeric_limits<int32_t>::max();    // Passes none.
  static constexpr int32_t kLast = kPadding - 1;                              // At a distance of +inf or NaN.

  // Far above f64's relative error in a sum of as many squares as the filter takes.
  static constexpr double kSlack = 1 + 0x1p-30;

  MetricId metric = MetricId::euclidean;
  double scale = 1;
  double rounding = 0;  // How far packing can move a row that lies in the ball.
  // By inner product, of a score. Otherwise the absolute error of a squared distance between unscaled rows.
  double error = 0;

  IntegerBound() = default;
  IntegerBound(MetricId metric, int64_t features, double scale, double centre_length)
      : metric(metric), scale(scale), rounding(0.501 * std::sqrt(static_cast<double>(features))) {
    const double sum_error = static_cast<double>(features + 8) * 0x1p-50;
    error = metric == MetricId::cosine ? sum_error : 0x1p-1000;
    if (metric != MetricId::inner_product) return;
    error =
        (rounding * ((2 * kRadius) + rounding)) + (sum_error * kRadius * ((scale * centre_length) + kRadius));
  }

  // The highest score of a point that could beat or tie this distance.
  int32_t threshold(double distance, const QueryTerms& query) const {
    if (!(distance < std::numeric_limits<double>::infinity())) return kLast;
    double score = ((distance + query.offset) * query.factor) + error;
    if (metric != MetricId::inner_product) {
      const double packed_distance = max_separation(distance) + (2 * rounding);
      score = ((packed_distance * packed_distance) - query.square) / 2;
    }
    return static_cast<int32_t>(std::clamp<double>(score + 1, kUnbounded, kLast - 1));
  }

  // No point with this score or a lower one, but for kUnbounded, is at a greater distance.
  double max_distance(int32_t score, const QueryTerms& query) const {
    constexpr double kUnknown = std::numeric_limits<double>::infinity();
    if (score >= kLast) return kUnknown;
    if (metric == MetricId::inner_product) return ((score + error) / query.factor) - query.offset;
    const double separation = std::sqrt((2.0 * score) + 1 + query.square) + (2 * rounding);
    // A row at the ball's surface may have been projected from anywhere beyond.
    if (std::sqrt(query.square) + separation >= kRadius) return kUnknown;
    return ((separation * separation * kSlack / (scale * scale)) + error) / squares_per_distance();
  }

 private:
  // The cosine distance is half the squared distance between unit vectors.
  double squares_per_distance() const { return metric == MetricId::cosine ? 2 : 1; }

  // How far apart two rows at this distance can be after scaling.
  double max_separation(double distance) const {
    return scale * std::sqrt((std::max(distance, 0.0) * squares_per_distance() * kSlack) + error);
  }
};

}  // namespace backreel::detail::cpu
