#pragma once

#include "ops/common/chain_rule.h"
#include "ops/common/row_params.h"

namespace backreel::detail {

// Both gradients of an elementwise product, for RowParams, from one read of the output's.
struct MultiplyGradients {
  struct Side {
    const void* other_factor;
    const void* addend;  // May be null.
    void* grad;          // May be the addend. The first side's may also be `grad_output`.
  };

  DType dtype;
  const void* grad_output;
  Side first, second;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto dy = group.load(grad_output, row);
    const auto gradient_of = [&](const Side& side) {
      return [&dy, adds = side.addend != nullptr, other = group.load(side.other_factor, row),
              accumulated = group.load_or_zeros(side.addend, row)](auto i) {
        const auto own = unless_zero(dy[i], dy[i] * other[i]);
        return adds ? accumulated[i] + own : own;
      };
    };
    const auto of_first = gradient_of(first);
    group.store(second.grad, row, gradient_of(second));
    group.store(first.grad, row, of_first);
  }
};

}  // namespace backreel::detail
