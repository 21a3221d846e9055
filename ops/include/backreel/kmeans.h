#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// How `kmeans` starts and stops.
struct KMeansOptions {
  /// The most times that the centres move. With 0 they are returned as they start.
  std::int64_t max_iterations = 100;
  /// [clusters, F], of x's dtype and device: where to start, in place of k-means++. They are only read.
  Tensor centres = {};
};

/// What kmeans() returns. None of it carries a gradient.
struct KMeans {
  /// [clusters, F], of x's dtype.
  Tensor centres;
  /// i64 [N]: `nearest(x, centres)`.
  Tensor assignments;
  /// A scalar: the sum of the points' squared distances to their centres. It is f32 unless x is f64.
  Tensor inertia;
};

/// Clusters the finite rows of x [N, F] by Lloyd's steps, until no assignment changes. 1-D points have F = 1,
/// and give 1-D centres. k-means++ draws from the generator that manual_seed() sets. A cluster that is still
/// empty when no assignment changes moves to the point farthest from any centre, and the steps go on.
/// It waits for the device, so it cannot be captured.
KMeans kmeans(const Tensor& x, std::int64_t clusters, const KMeansOptions& options = {});

}  // namespace backreel
