#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

// Which points the CPU's filter may pass over. docs/internals/cpu.md has the proof.
namespace backreel::detail::cpu {

struct IntegerBound {
  // Rows are drawn into a ball of this radius, so that coordinates fit in 16 bits and scores in 32.
  static constexpr double kRadius = 32000;
  // A row that is longer after scaling, or not finite, is left out.
  static constexpr double kLongest = 1e30;
  // With a scale in this range, no distance between rows that are not left out can overflow.
  static constexpr double kMinScale = 1e-100, kMaxScale = 1e100;
  static constexpr int32_t kLeftOut = std::numeric_limits<int32_t>::max();

  // Far more than f64 can lose in a sum of as many features as the filter takes, in any order.
  static constexpr double kSlack = 1 + 0x1p-30;
  static constexpr double kUnderflow = 0x1p-1000;

  double scale = 1;
  double rounding = 0;  // How far packing can move a row that lies in the ball.

  IntegerBound() = default;
  IntegerBound(double scale, int64_t features)
      : scale(scale), rounding(0.501 * std::sqrt(static_cast<double>(features))) {}

  // Whether the contract's distance is sure to be less for the first estimate than for the second.
  static bool is_surely_less(double estimate, double other) { return estimate * kSlack < other; }

  // After scaling, no point that could beat or tie this estimate is farther from the query.
  double reach(double estimate) const { return scale * std::sqrt((estimate * kSlack) + kUnderflow); }

  // The highest score that such a point can have, for a query whose packed row has this squared length.
  int32_t bar(double estimate, int32_t query_square) const {
    const double packed_reach = reach(estimate) + (2 * rounding);
    const double score = ((packed_reach * packed_reach) - query_square) / 2;
    return static_cast<int32_t>(std::min<double>(score + 1, kLeftOut - 1));
  }

  // Whether every point that was left out is farther from a query of this scaled length.
  bool beats_left_out(double estimate, double query_length) const {
    return query_length + reach(estimate) < kLongest / 2;
  }
};

}  // namespace backreel::detail::cpu
