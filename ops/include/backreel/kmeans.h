#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// How `kmeans` starts and stops.
struct KMeansOptions {
  /// The most times that the centres move.
  std::int64_t max_iterations = 100;
  /// [clusters, F]: where to start, in place of k-means++.
  Tensor centres = {};
};

/// What kmeans() returns.
struct KMeans {
  /// [clusters, F].
  Tensor centres;
  /// i64 [N]: `nearest(x, centres)`.
  Tensor assignments;
  /// A scalar: the sum of the points' squared distances to their centres.
  Tensor inertia;
};

/// Clusters the rows of x [N, F] by Lloyd's steps, until no assignment changes.
KMeans kmeans(const Tensor& x, std::int64_t clusters, const KMeansOptions& options = {});

}  // namespace backreel
