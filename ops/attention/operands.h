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

// For a backward pass off the tape.

// Turns {dq, dk, dv} for the operands of `with_positive_scale` into those for q and k.
Tensors with_given_scale(Tensors grads, const Tensor& q, const Tensor& k, std::optional<double> given_scale);
void check_results(const Checks& check, const Tensor& q, const Tensor& v, const Tensor& dy, const Tensor& y);

}  // namespace backreel::detail
