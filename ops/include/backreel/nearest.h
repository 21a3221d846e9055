#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// For each row of x [N, F], the row of y [M, F] with the same batch id and the least squared distance,
/// as i64 [N]. The answer is that of f64 arithmetic on the stored values, with the lowest index on ties.
/// 1-D points have F = 1. Batch ids are sorted and non-negative, and default to 0.
Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x = {}, const Tensor& batch_y = {});

}  // namespace backreel
