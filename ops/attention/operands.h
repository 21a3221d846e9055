#pragma once

#include <optional>

#include "core/tensor/checks.h"

// What `attention` and `sparse_attention` both do with q, k, v and the scale.
namespace backreel::detail {

void check_operands(const Checks& check, const Tensor& q, const Tensor& k, const Tensor& v);

// They give the caller's scores, as the kernels need them: with a positive scale, and a D above 0.
struct ScoreOperands {
  Tensor q, k;
  double scale;
};

ScoreOperands with_positive_scale(const Checks& check, const Tensor& q, const Tensor& k,
                                  std::optional<double> given_scale);

}  // namespace backreel::detail
