#include <backreel/reference.h>

#include <algorithm>

#include "ops/reference/exhaustive_search.h"
#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

HostMatrix points_of(const Checks& check, std::string_view role, const Tensor& points) {
  check.that(points.defined() && (points.dim() == 1 || points.dim() == 2), role,
             " must be [rows, F] or [rows], but is ", about(points));
  return HostMatrix(points.dim() == 1 ? points.detach().unsqueeze(1) : points);
}

std::vector<int64_t> ids_of(const Checks& check, std::string_view role, const Tensor& batch, int64_t rows) {
  std::vector<int64_t> ids = integers_or(check, role, batch, {rows}, 0);
  check.that(std::ranges::is_sorted(ids) && (ids.empty() || ids.front() >= 0), role,
             " must be sorted and not negative, but is ", batch);
  return ids;
}

Knn search(const Checks& check, const Tensor& x, const Tensor& y, int64_t k, const KnnOptions& options) {
  const Tensor queries = points_of(check, "x", x).tensor();
  const Tensor points = points_of(check, "y", y).tensor();
  check.that(queries.size(1) == points.size(1), "x and y must have one F, but are ", about(x), " and ",
             about(y));
  check.that(k >= 0, "k must not be negative, but is ", k);
  const std::vector<int64_t> query_ids = ids_of(check, "batch_x", options.batch_x, queries.size(0));
  const std::vector<int64_t> point_ids = ids_of(check, "batch_y", options.batch_y, points.size(0));

  std::vector<Candidates> candidates;
  for (const int64_t id : query_ids) {
    const auto [begin, end] = std::ranges::equal_range(point_ids, id);
    candidates.push_back({begin - point_ids.begin(), end - point_ids.begin()});
  }
  return exhaustive_search(queries, points, candidates, k, options.metric, options.exclude_self);
}

Nearest search_for_one(const Checks& check, const Tensor& x, const Tensor& y, const Tensor& batch_x,
                       const Tensor& batch_y) {
  const Knn found = search(check, x, y, 1, {.batch_x = batch_x, .batch_y = batch_y});
  const std::vector<int64_t> query_ids = ids_of(check, "batch_x", batch_x, x.size(0));
  const std::vector<int64_t> chosen = found.indices.to_vector<int64_t>();
  for (int64_t query = 0; query < x.size(0); ++query) {
    check.that(chosen[query] >= 0, "id ", query_ids[query], " of batch_x has no row in y");
  }
  return {.squared_distances = found.distances.squeeze(1), .indices = found.indices.squeeze(1)};
}

using Row = Eigen::RowVectorXd;

// The gradient in `a` of the distance between `a` and `b`. Each metric is symmetric.
Row distance_gradient(Metric metric, const Row& a, const Row& b) {
  if (metric == Metric::euclidean) return 2 * (a - b);
  if (metric == Metric::inner_product) return -b;
  if (a.norm() == 0 || b.norm() == 0) return Row::Zero(a.size());
  const Row unit_a = a / a.norm();
  const Row unit_b = b / b.norm();
  return ((unit_a.dot(unit_b) * unit_a) - unit_b) / a.norm();
}

// `indices` is [N] or [N, k].
NearestGrads backward(const Checks& check, const Tensor& ddistances, const Tensor& x, const Tensor& y,
                      Metric metric, const Tensor& indices) {
  check.that(ddistances.defined() && ddistances.shape() == indices.shape(), "ddistances must be ",
             indices.shape(), ", but is ", about(ddistances));
  const std::vector<double> weights = ddistances.to_vector<double>();
  const std::vector<int64_t> chosen = indices.to_vector<int64_t>();
  const Matrix queries = points_of(check, "x", x).matrix();
  const Matrix points = points_of(check, "y", y).matrix();

  const HostMatrix dx = HostMatrix::zeros({queries.rows(), queries.cols()});
  const HostMatrix dy = HostMatrix::zeros({points.rows(), points.cols()});
  // Without features a matrix has no memory, and Eigen would step through a null pointer.
  for (int64_t pair = 0; pair < std::ssize(chosen) && queries.cols() > 0; ++pair) {
    if (chosen[pair] < 0 || weights[pair] == 0) continue;
    const int64_t query = pair / (std::ssize(chosen) / queries.rows());
    const Row a = queries.row(query);
    const Row b = points.row(chosen[pair]);
    dx.matrix().row(query) += weights[pair] * distance_gradient(metric, a, b);
    dy.matrix().row(chosen[pair]) += weights[pair] * distance_gradient(metric, b, a);
  }
  return {.dx = dx.tensor().reshape(x.shape()), .dy = dy.tensor().reshape(y.shape())};
}

}  // namespace

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y) {
  return search_for_one(Checks("reference::nearest"), x, y, batch_x, batch_y).indices;
}

Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x,
                               const Tensor& batch_y) {
  return search_for_one(Checks("reference::nearest_with_distances"), x, y, batch_x, batch_y);
}

NearestGrads nearest_backward(const Tensor& ddistances, const Tensor& x, const Tensor& y,
                              const Tensor& batch_x, const Tensor& batch_y) {
  constexpr Checks check("reference::nearest_backward");
  return backward(check, ddistances, x, y, Metric::euclidean,
                  search_for_one(check, x, y, batch_x, batch_y).indices);
}

Knn knn(const Tensor& x, const Tensor& y, int64_t k, const KnnOptions& options) {
  return search(Checks("reference::knn"), x, y, k, options);
}

NearestGrads knn_backward(const Tensor& ddistances, const Tensor& x, const Tensor& y, int64_t k,
                          const KnnOptions& options) {
  constexpr Checks check("reference::knn_backward");
  return backward(check, ddistances, x, y, options.metric, search(check, x, y, k, options).indices);
}

}  // namespace backreel::reference
