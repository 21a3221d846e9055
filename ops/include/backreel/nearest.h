#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// How `nearest` searches.
struct NearestOptions {
  /// Works out every distance in f64, with no filter: the same answers, to compare with.
  bool direct = false;
};

/// For each row of x [N, F], the row of y [M, F] with the same batch id and the least squared distance,
/// as i64 [N]. The answer is that of f64 arithmetic on the stored values, with the lowest index on ties.
/// 1-D points have F = 1. Batch ids are sorted and non-negative, and default to 0.
Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x = {}, const Tensor& batch_y = {},
               const NearestOptions& options = {});

/// What `nearest_with_distances` gives, each as [N].
struct Nearest {
  Tensor squared_distances, indices;
};

/// `nearest`, with each row's f64 sum: as f64 for points of f64, and else rounded once to f32.
/// The distances carry a gradient to x and y, with the choice of rows held fixed.
Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x = {},
                               const Tensor& batch_y = {}, const NearestOptions& options = {});

}  // namespace backreel
