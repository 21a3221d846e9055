#pragma once

#include <cmath>
#include <type_traits>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// Takes a row's elements to a mean of 0 and a variance of 1.
template <class Real>
class Standardizer {
 public:
  // Two passes, since a variance from the mean of the squares would cancel. Squares are taken in f64, where
  // no f32 or bf16 value overflows.
  template <class Group, class Row>
  BACKREEL_HOST_DEVICE Standardizer(const Group& group, const Row& row, double eps) {
    const auto width = static_cast<double>(group.width);
    const double mean = group.sum([&](auto i) { return double{row[i]}; }) / width;
    unit_ = std::abs(mean) > 1 ? 0.5F : 1.0F;
    high_ = static_cast<Real>(mean * unit_);
    if constexpr (std::is_same_v<Real, double>) {
      low_ = group.sum([&](auto i) { return (row[i] * unit_) - high_; }) / width;
    } else {
      low_ = static_cast<Real>((mean * unit_) - high_);
    }
    const double squares =
        group.sum([&](auto i) { return double{centred(row[i])} * double{centred(row[i])}; });
    scale_ = static_cast<Real>(1 / std::sqrt((squares * (1 / width)) + (eps * unit_ * unit_)));
  }

  BACKREEL_HOST_DEVICE Real operator()(Real x) const { return centred(x) * scale_; }

  // The row's gradient, from that of the result. Both are functions of a coordinate.
  template <class Group, class Row, class Incoming>
  BACKREEL_HOST_DEVICE auto gradient(const Group& group, const Row& row, const Incoming& incoming) const {
    const auto mean_of = [&](const auto& term) {
      return static_cast<Real>(group.sum(term) * (1 / static_cast<double>(group.width)));
    };
    const Real mean = mean_of(incoming);
    const Real slope = mean_of([&](auto i) { return (incoming(i) - mean) * (*this)(row[i]); });
    return [this, &row, incoming, mean, slope](auto i) {
      return scale_ * unit_ * (incoming(i) - mean - ((*this)(row[i]) * slope));
    };
  }

 private:
  BACKREEL_HOST_DEVICE Real centred(Real x) const { return (x * unit_) - high_ - low_; }

  Real unit_;        // All else is scaled by it: halved, a difference of two huge values cannot overflow.
  Real high_, low_;  // The mean in two parts, since its rounding may be large beside the spread.
  Real scale_;
};

}  // namespace backreel::detail
