#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// How `nearest` searches.
struct NearestOptions {
  /// Brute force: computes every distance in f64, with no filter. The results are the same.
  bool direct = false;
};

/// For each row of x [N, F], the row of y [M, F] with the same batch id and the smallest squared distance,
/// as i64 [N]. The answer is that of f64 arithmetic on the stored values, with the lowest index on ties.
/// 1-D points have F = 1. Batch ids are sorted and non-negative, and default to 0.
Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x = {}, const Tensor& batch_y = {},
               const NearestOptions& options = {});

/// What nearest_with_distances() returns.
struct Nearest {
  /// @{ [N]: one for each row of x.
  Tensor squared_distances, indices;
  /// @}
};

/// nearest(), with the squared distances. They are computed in f64, and rounded once to f32 unless the points
/// are f64. They carry a gradient to x and y, with the indices held fixed.
Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x = {},
                               const Tensor& batch_y = {}, const NearestOptions& options = {});

}  // namespace backreel
