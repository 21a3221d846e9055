#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

// The error bound by which the CPU's filter rules out points. docs/internals/cpu.md has the proof.
namespace backreel::detail::cpu {

struct IntegerBound {
  // Rows are projected into a ball of this radius, so that coordinates fit in 16 bits and scores in 32.
  static constexpr double kRadius = 32000;
  // A row that is longer after scaling, or not finite, is excluded from the filter.
  static constexpr double kMaxLength = 1e30;
  // With a scale in this range, no distance between rows that are not excluded can overflow.
  static constexpr double kMinScale = 1e-100, kMaxScale = 1e100;
  static constexpr int32_t kExcluded = std::numeric_limits<int32_t>::max();

  // Far above f64's relative error in a sum of as many features as the filter takes, in any order.
  static constexpr double kSlack = 1 + 0x1p-30;
  static constexpr double kUnderflow = 0x1p-1000;

  double scale = 1;
  double rounding = 0;  // How far packing can move a row that lies in the ball.

  IntegerBound() = default;
  IntegerBound(double scale, int64_t features)
      : scale(scale), rounding(0.501 * std::sqrt(static_cast<double>(features))) {}

  // Whether the exact distance is sure to be less for the first estimate than for the second.
  static bool is_surely_less(double estimate, double other) { return estimate * kSlack < other; }

  // After scaling, no point that could beat or tie this estimate is farther from the query.
  double max_distance(double estimate) const { return scale * std::sqrt((estimate * kSlack) + kUnderflow); }

  // The highest score that such a point can have, for a query whose packed row has this squared length.
  int32_t threshold(double estimate, int32_t query_square) const {
    const double packed_distance = max_distance(estimate) + (2 * rounding);
    const double score = ((packed_distance * packed_distance) - query_square) / 2;
    return static_cast<int32_t>(std::min<double>(score + 1, kExcluded - 1));
  }

  // Whether every point that was excluded is farther from a query of this scaled length.
  bool rules_out_excluded(double estimate, double query_length) const {
    return query_length + max_distance(estimate) < kMaxLength / 2;
  }
};

}  // namespace backreel::detail::cpu
