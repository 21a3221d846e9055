#pragma once

#include <optional>

#include "tools/check/common.h"

namespace checker {

struct Bias {
  std::int64_t sums;
  // Their mean error, as a share of their size.
  double share;
};

// Where a sum's terms share one sign, a lost one can be below one ulp of the result, but it moves many
// sums one way, and rounding does not. `scale` is the L2 norm of each sum's terms. Each matrix of a
// stack is judged by itself.
std::optional<Bias> find_bias(const Tensor& actual, const Tensor& expected, const Tensor& scale,
                              br::DType rounded_to);

}  // namespace checker
