#pragma once

#include "ops/nearest/nearest_params.h"

namespace backreel::detail {

// Between a query and one of its neighbours. In f64, where no square of a narrower float overflows or
// underflows, and the cosine of nearly parallel vectors keeps enough digits.
struct Angle {
  double cosine;
  double inverse_x_norm, inverse_y_norm;
  bool exists;  // Not for a zero vector.
};

// What one pair adds to the gradient of `own`, which is either of its two rows: each metric is symmetric.
template <class T>
struct GradientTerm {
  MetricId metric = MetricId::euclidean;
  Wide<T> weight = 0;
  const T *own = nullptr, *other = nullptr;
  double cosine = 0, inverse_own_norm = 0, inverse_other_norm = 0;

  // Then it has no rows to read, and an infinity or NaN in them stays out of the gradient.
  BACKREEL_HOST_DEVICE bool is_zero() const { return weight == 0; }

  // For one feature of the two rows.
  BACKREEL_HOST_DEVICE Wide<T> of(T own_value, T other_value) const {
    const Wide<T> a = widen(own_value);
    const Wide<T> b = widen(other_value);
    if (metric == MetricId::euclidean) return 2 * weight * (a - b);
    if (metric == MetricId::inner_product) return -weight * b;
    const double across = (cosine * (a * inverse_own_norm)) - (b * inverse_other_norm);
    return static_cast<Wide<T>>(weight * across * inverse_own_norm);
  }
};

// A search's results. Pair `query * k + rank` is a query and its neighbour of that rank.
struct NeighbourPairs {
  enum class Side { query, point };

  DType dtype;
  MetricId metric;
  const void* x;  // Dense [queries, features].
  const void* y;  // Dense [points, features].
  int64_t queries, points, features, k;
  const int64_t* indices;
  const void* weights;  // The distances' gradient: dense, and of the widened dtype.
  Angle* angles;        // Only for the cosine.

  // Padding has none. After a fault in the batch ids, an index may be anything.
  BACKREEL_HOST_DEVICE bool has_point(int64_t pair) const {
    return indices[pair] >= 0 && indices[pair] < points;
  }

  template <class T>
  BACKREEL_HOST_DEVICE GradientTerm<T> term(Side side, int64_t query, int64_t pair) const {
    const Angle angle = metric == MetricId::cosine ? angles[pair] : Angle{0, 0, 0, has_point(pair)};
    if (!angle.exists) return {};
    const Wide<T> weight = static_cast<const Wide<T>*>(weights)[pair];
    const T* a = static_cast<const T*>(x) + (query * features);
    const T* b = static_cast<const T*>(y) + (indices[pair] * features);
    if (side == Side::query) {
      return {metric, weight, a, b, angle.cosine, angle.inverse_x_norm, angle.inverse_y_norm};
    }
    return {metric, weight, b, a, angle.cosine, angle.inverse_y_norm, angle.inverse_x_norm};
  }
};

// Fills the pairs' angles.
struct AnglesParams {
  NeighbourPairs pairs;

  template <class T>
  BACKREEL_HOST_DEVICE Angle angle_of(int64_t pair) const {
    if (!pairs.has_point(pair)) return {};
    const T* x = static_cast<const T*>(pairs.x) + (pair / pairs.k * pairs.features);
    const T* y = static_cast<const T*>(pairs.y) + (pairs.indices[pair] * pairs.features);
    double xy = 0;
    double xx = 0;
    double yy = 0;
    for (int64_t feature = 0; feature < pairs.features; ++feature) {
      const double a = widen(x[feature]);
      const double b = widen(y[feature]);
      xy += a * b;
      xx += a * a;
      yy += b * b;
    }
    if (xx == 0 || yy == 0) return {};
    const double x_norm = std::sqrt(xx);
    const double y_norm = std::sqrt(yy);
    return {xy / (x_norm * y_norm), 1 / x_norm, 1 / y_norm, true};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// Sums each query's terms in the order of their ranks.
struct QueryGradientParams {
  NeighbourPairs pairs;
  void* dx;  // [queries, features], of the widened dtype.

  void run(Cpu) const;
  void run(Gpu) const;
};

// Writes out the points' terms for a chunk of the pairs, and the rows that a scatter-add is to add them to.
struct PointTermsParams {
  NeighbourPairs pairs;
  Range chunk;
  void* terms;    // [chunk.size(), features], of the widened dtype.
  int64_t* rows;  // [chunk.size()]

  // Padding's zeros may go anywhere, and are spread so that no one row has to sum them all.
  BACKREEL_HOST_DEVICE int64_t row_of(int64_t pair) const {
    return pairs.has_point(pair) ? pairs.indices[pair] : pair % pairs.points;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
