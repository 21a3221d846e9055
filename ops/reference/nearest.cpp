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

Nearest search(const Checks& check, const Tensor& x, const Tensor& y, const Tensor& batch_x,
               const Tensor& batch_y) {
  const Tensor queries = points_of(check, "x", x).tensor();
  const Tensor points = points_of(check, "y", y).tensor();
  check.that(queries.size(1) == points.size(1), "x and y must have one F, but are ", about(x), " and ",
             about(y));
  const std::vector<int64_t> query_ids = ids_of(check, "batch_x", batch_x, queries.size(0));
  const std::vector<int64_t> point_ids = ids_of(check, "batch_y", batch_y, points.size(0));

  std::vector<Candidates> candidates;
  for (const int64_t id : query_ids) {
    const auto [begin, end] = std::ranges::equal_range(point_ids, id);
    check.that(begin != end, "id ", id, " of batch_x has no row in y");
    candidates.push_back({begin - point_ids.begin(), end - point_ids.begin()});
  }
  return exhaustive_search(queries, points, candidates);
}

}  // namespace

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y) {
  return search(Checks("reference::nearest"), x, y, batch_x, batch_y).indices;
}

Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x,
                               const Tensor& batch_y) {
  return search(Checks("reference::nearest_with_distances"), x, y, batch_x, batch_y);
}

// The gradient of |x - y|^2 is 2 (x - y) in x, and the opposite in y.
NearestGrads nearest_backward(const Tensor& ddistances, const Tensor& x, const Tensor& y,
                              const Tensor& batch_x, const Tensor& batch_y) {
  constexpr Checks check("reference::nearest_backward");
  const auto chosen = search(check, x, y, batch_x, batch_y).indices.to_vector<int64_t>();
  const Shape one_for_each_query{x.size(0)};
  check.that(ddistances.defined() && ddistances.shape() == one_for_each_query, "ddistances must be ",
             one_for_each_query, ", but is ", about(ddistances));
  const std::vector<double> weights = ddistances.to_vector<double>();
  const Matrix queries = points_of(check, "x", x).matrix();
  const Matrix points = points_of(check, "y", y).matrix();

  const HostMatrix dx = HostMatrix::zeros({queries.rows(), queries.cols()});
  const HostMatrix dy = HostMatrix::zeros({points.rows(), points.cols()});
  // Without features a matrix has no memory, and Eigen would step through a null pointer.
  for (int64_t query = 0; query < queries.rows() && queries.cols() > 0; ++query) {
    dx.matrix().row(query) = 2 * weights[query] * (queries.row(query) - points.row(chosen[query]));
    dy.matrix().row(chosen[query]) -= dx.matrix().row(query);
  }
  return {.dx = dx.tensor().reshape(x.shape()), .dy = dy.tensor().reshape(y.shape())};
}

}  // namespace backreel::reference
