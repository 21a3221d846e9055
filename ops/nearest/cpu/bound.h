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
  // What f64's own rounding adds: to a score by inner product, and otherwise to a scaled distance's square.
  double f64_error = 0;
  // How far apart that lets two scaled distances be that f64 puts in the wrong order, beyond kSlack.
  double f64_margin = 0;

  IntegerBound() = default;
  IntegerBound(MetricId metric, int64_t features, double scale, double centre_length)
      : metric(metric), scale(scale), rounding(0.501 * std::sqrt(static_cast<double>(features))) {
    const double sum_error = static_cast<double>(features + 8) * 0x1p-50;
    constexpr double kUnderflow = 0x1p-1000;
    f64_error = metric == MetricId::inner_product
                    ? sum_error * kRadius * ((scale * centre_length) + kRadius)
                    : scale * scale * (metric == MetricId::cosine ? sum_error : kUnderflow);
    f64_margin = std::sqrt(3 * f64_error);
  }

  // The highest score of a point that could beat or tie this distance.
  int32_t threshold(double distance, const QueryTerms& query) const {
    if (!(distance < std::numeric_limits<double>::infinity())) return kLast;
    if (metric == MetricId::inner_product) {
      return at_least(((distance + query.offset) * query.factor) + product_error());
    }
    // The cosine distance is half the squared distance between unit vectors.
    const double square = std::max(distance, 0.0) * (metric == MetricId::cosine ? 2 : 1);
    return threshold_within(std::sqrt((square * (scale * scale) * kSlack) + f64_error), query);
  }

  // The highest score of a point that could beat or tie one with this score, or a lower one but kUnbounded.
  int32_t threshold_after(int32_t score, const QueryTerms& query) const {
    if (score >= kLast) return kLast;
    if (metric == MetricId::inner_product) return at_least(score + (2 * product_error()));
    const double separation = std::sqrt((2.0 * score) + 1 + query.square) + (2 * rounding);
    // A row at the ball's surface may have been projected from anywhere beyond.
    const double spare = kRadius - separation;
    if (spare <= 0 || spare * spare <= query.square) return kLast;
    return threshold_within((separation * kSlack) + f64_margin, query);
  }

 private:
  static int32_t at_least(double score) {
    return static_cast<int32_t>(std::clamp<double>(score + 1, kUnbounded, kLast - 1));
  }

  double product_error() const { return (rounding * ((2 * kRadius) + rounding)) + f64_error; }

  // For points that lie this close to the query after scaling.
  int32_t threshold_within(double separation, const QueryTerms& query) const {
    const double packed_distance = separation + (2 * rounding);
    return at_least(((packed_distance * packed_distance) - query.square) / 2);
  }
};

}  // namespace backreel::detail::cpu
