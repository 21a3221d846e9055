#pragma once

#include <cmath>

#include "core/kernels/convert.h"
#include "ops/common/row_params.h"

namespace backreel::detail {

struct RmsNormInputs {
  DType dtype, parameter_dtype;
  const void* x;
  const void* gain;
  double eps;

  // Squares are taken in f64, where no f32 or bf16 value overflows.
  template <class T, class Team, class Row>
  BACKREEL_HOST_DEVICE Wide<T> inverse_rms(const Team& team, const Row& row) const {
    const double squares = team.sum([&](auto i) { return double{row[i]} * double{row[i]}; });
    return static_cast<Wide<T>>(1 / std::sqrt((squares / static_cast<double>(team.width)) + eps));
  }
};

struct RmsNorm : RmsNormInputs {
  void* out;

  template <class T, class Parameter, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const auto in = team.load(x, row);
    const auto gains = load_parameter<T, Parameter>(team, gain);
    const Wide<T> scale = inverse_rms<T>(team, in);
    team.store(out, row, [&](auto i) { return in[i] * scale * gains[i]; });
  }
};

struct RmsNormGradient : RmsNormInputs {
  const void* grad_output;
  const void* addend;  // For grad_x. Either may be null.
  void* grad_x;
  ColumnSums column_sums;  // The gain's gradient.

  template <class T, class Parameter, class Team>
  BACKREEL_HOST_DEVICE void on_row(Team& team, int64_t row) const {
    const auto in = team.load(x, row);
    const auto dy = team.load(grad_output, row);
    const auto gains = load_parameter<T, Parameter>(team, gain);
    const auto earlier = team.load_or_zeros(addend, row);
    const Wide<T> scale = inverse_rms<T>(team, in);
    const auto normed = [&](auto i) { return in[i] * scale; };
    const auto grad_normed = [&](auto i) { return dy[i] * gains[i]; };

    team.add_to_columns([&](auto i) { return dy[i] * normed(i); });
    if (grad_x == nullptr) return;
    const double dot = team.sum([&](auto i) { return grad_normed(i) * normed(i); });
    const auto along = static_cast<Wide<T>>(dot / static_cast<double>(team.width));
    team.store(grad_x, row,
               [&](auto i) { return (scale * (grad_normed(i) - (normed(i) * along))) + earlier[i]; });
  }
};

}  // namespace backreel::detail
