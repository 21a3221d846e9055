#pragma once

#include <cmath>

#include "core/kernels/convert.h"
#include "ops/common/row_params.h"

namespace backreel::detail {

struct RmsNormInputs {
  DType dtype, weight_dtype;
  const void* x;
  const void* gain;
  double eps;

  // Squares are taken in f64, where no f32 or bf16 value overflows.
  template <class T, class Group, class Row>
  BACKREEL_HOST_DEVICE Wide<T> inverse_rms(const Group& group, const Row& row) const {
    const double squares = group.sum([&](auto i) { return double{row[i]} * double{row[i]}; });
    return static_cast<Wide<T>>(1 / std::sqrt((squares / static_cast<double>(group.width)) + eps));
  }
};

struct RmsNorm : RmsNormInputs {
  void* out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto in = group.load(x, row);
    const auto gains = load_weight<T, Weight>(group, gain);
    const Wide<T> scale = inverse_rms<T>(group, in);
    group.store(out, row, [&](auto i) { return in[i] * scale * gains[i]; });
  }
};

struct RmsNormGradient : RmsNormInputs {
  const void* grad_output;
  const void* addend;  // For grad_x. Either may be null.
  void* grad_x;
  ColumnSums column_sums;  // The gain's gradient.

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t row) const {
    const auto in = group.load(x, row);
    const auto dy = group.load(grad_output, row);
    const auto gains = load_weight<T, Weight>(group, gain);
    const auto prior = group.load_or_zeros(addend, row);
    const Wide<T> scale = inverse_rms<T>(group, in);
    const auto normed = [&](auto i) { return in[i] * scale; };
    const auto grad_normed = [&](auto i) { return dy[i] * gains[i]; };

    group.add_to_columns([&](auto i) { return dy[i] * normed(i); });
    if (grad_x == nullptr) return;
    const double dot = group.sum([&](auto i) { return grad_normed(i) * normed(i); });
    const auto mean_dot = static_cast<Wide<T>>(dot / static_cast<double>(group.width));
    group.store(grad_x, row,
                [&](auto i) { return (scale * (grad_normed(i) - (normed(i) * mean_dot))) + prior[i]; });
  }
};

}  // namespace backreel::detail
