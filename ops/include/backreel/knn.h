#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// What a distance is. Lower is better in each.
enum class Metric {
  euclidean,      ///< The squared Euclidean distance.
  inner_product,  ///< The negated inner product.
  cosine,         ///< One minus the cosine. A zero vector has cosine 0 with everything.
};

/// How `knn` searches.
struct KnnOptions {
  /// @{ The batch id of each row, sorted and non-negative; 0 by default. A query searches its own batch.
  Tensor batch_x = {}, batch_y = {};
  /// @}
  /// What a distance is.
  Metric metric = Metric::euclidean;
  /// Query i never gets row i, as in a graph of points against themselves.
  bool exclude_self = false;
  /// Brute force: computes every distance in f64, with no filter. The results are the same.
  bool direct = false;
};

/// Each query's neighbours, best first. Where there are fewer than k, -1 follows them, at a distance of +inf.
struct Knn {
  /// [N, k]: f64 for f64 points, and otherwise rounded once to f32.
  Tensor distances;
  /// i64 [N, k]: rows of y.
  Tensor indices;
};

/// For each row of x [N, F], the k nearest rows of y [M, F]. The answer is that of f64 arithmetic on the
/// stored values, with the lowest index first on ties, and NaN last. 1-D points have F = 1. The distances
/// carry a gradient to x and y, with the indices held fixed.
Knn knn(const Tensor& x, const Tensor& y, std::int64_t k, const KnnOptions& options = {});

/// Points that are prepared once for many searches. Copies of an index share its memory.
class KnnIndex {
 public:
  /// Copies y [M, F], so a later write to y changes nothing here.
  explicit KnnIndex(const Tensor& y, Metric metric = Metric::euclidean);

  /// What knn() gives for x and these points. The distances carry a gradient to x alone.
  Knn search(const Tensor& x, std::int64_t k) const;

 private:
  Tensor points_, prepared_;
  Metric metric_;
};

}  // namespace backreel
