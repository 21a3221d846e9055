#pragma once

#include "core/kernels/convert.h"
#include "ops/common/row_params.h"
#include "ops/common/standardizer.h"

// RowParams functors for group_norm and layer_norm. Each group of features is a row of its own.
namespace backreel::detail {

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
    const auto dx = standardized.gradient(group, in, [&](auto i) { return dy[i] * gains[i]; });
    group.store(grad_x, row, [&](auto i) { return dx(i) + prior[i]; });
  }
};

}  // namespace backreel::detail
