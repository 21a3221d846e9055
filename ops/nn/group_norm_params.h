#pragma once

#include <cmath>

#include "core/kernels/convert.h"
#include "ops/common/row_params.h"

// RowParams functors for group_norm and layer_norm. Each group of features is a row of its own.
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
  BACKREEL_HOST_DEVICE Real inverse_deviation() const { return scale_ * unit_; }

 private:
  BACKREEL_HOST_DEVICE Real centred(Real x) const { return (x * unit_) - high_ - low_; }

  Real unit_;        // All else is scaled by it: halved, a difference of two huge values cannot overflow.
  Real high_, low_;  // The mean in two parts, since its rounding may be large beside the spread.
  Real scale_;
};

struct GroupNormInputs {
  DType dtype, weight_dtype;
  int64_t weight_rows;  // The number of groups.
  const void* x;
  const void* gain;
  double eps;
};

struct GroupNorm : GroupNormInputs {
  const void* bias;  // May be null.
  void* out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto in = group.load(x, row);
    const auto gains = load_weight<T, Weight>(group, gain, row % weight_rows);
    const Standardizer<Wide<T>> standardized(group, in, eps);
    if (bias == nullptr) return group.store(out, row, [&](auto i) { return standardized(in[i]) * gains[i]; });
    const auto biases = load_weight<T, Weight>(group, bias, row % weight_rows);
    group.store(out, row, [&](auto i) { return (standardized(in[i]) * gains[i]) + biases[i]; });
  }
};

struct GroupNormGradient : GroupNormInputs {
  const void* grad_output;
  const void* addend;  // For grad_x. Either may be null.
  void* grad_x;
  ColumnSums column_sums;  // The gain's gradient.

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t row) const {
    const auto in = group.load(x, row);
    const auto dy = group.load(grad_output, row);
    const Standardizer<Wide<T>> standardized(group, in, eps);
    group.add_to_columns([&](auto i) { return dy[i] * standardized(in[i]); });
    if (grad_x == nullptr) return;

    const auto gains = load_weight<T, Weight>(group, gain, row % weight_rows);
    const auto prior = group.load_or_zeros(addend, row);
    const auto mean_of = [&](const auto& term) {
      return static_cast<Wide<T>>(group.sum(term) * (1 / static_cast<double>(group.width)));
    };
    const auto scaled = [&](auto i) { return dy[i] * gains[i]; };
    const Wide<T> mean = mean_of(scaled);
    const Wide<T> slope = mean_of([&](auto i) { return (scaled(i) - mean) * standardized(in[i]); });
    group.store(grad_x, row, [&](auto i) {
      return (standardized.inverse_deviation() * (scaled(i) - mean - (standardized(in[i]) * slope))) +
             prior[i];
    });
  }
};

}  // namespace backreel::detail
