#include <backreel/reference.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "host_values.h"

namespace backreel::reference {
namespace {

// Column-major, so that one feature of many points is one vector.
Eigen::MatrixXd points_of(const Checks& check, std::string_view role, const Tensor& points) {
  check.that(points.defined() && (points.dim() == 1 || points.dim() == 2), role,
             " must be [rows, F] or [rows], but is ", about(points));
  return HostMatrix(points.dim() == 1 ? points.detach().unsqueeze(1) : points).matrix();
}

std::vector<int64_t> ids_of(const Checks& check, std::string_view role, const Tensor& batch, int64_t rows) {
  std::vector<int64_t> ids = integers_or(check, role, batch, {rows}, 0);
  check.that(std::ranges::is_sorted(ids) && (ids.empty() || ids.front() >= 0), role,
             " must be sorted and not negative, but is ", batch);
  return ids;
}

Nearest search(const Checks& check, const Tensor& x, const Tensor& y, const Tensor& batch_x,
               const Tensor& batch_y) {
  const Eigen::MatrixXd queries = points_of(check, "x", x);
  const Eigen::MatrixXd points = points_of(check, "y", y);
  check.that(queries.cols() == points.cols(), "x and y must have one F, but are ", about(x), " and ",
             about(y));
  const std::vector<int64_t> query_ids = ids_of(check, "batch_x", batch_x, queries.rows());
  const std::vector<int64_t> point_ids = ids_of(check, "batch_y", batch_y, points.rows());

  std::vector<int64_t> answers;
  std::vector<double> least_distances;
  for (int64_t query = 0; query < queries.rows(); ++query) {
    const auto [begin, end] = std::ranges::equal_range(point_ids, query_ids[query]);
    check.that(begin != end, "id ", query_ids[query], " of batch_x has no row in y");
    const int64_t first = begin - point_ids.begin();
    Eigen::ArrayXd distances = Eigen::ArrayXd::Zero(end - begin);
    for (int64_t feature = 0; feature < points.cols(); ++feature) {
      distances +=
          (queries(query, feature) - points.col(feature).segment(first, distances.size()).array()).square();
    }
    const auto is_nearer = [](double a, double b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    const std::span all(distances.data(), distances.size());
    const auto least = std::ranges::min_element(all, is_nearer);
    answers.push_back(first + (least - all.begin()));
    least_distances.push_back(*least);
  }
  return {.squared_distances = tensor(least_distances), .indices = tensor(answers)};
}

}  // namespace

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y) {
  return search(Checks("reference::nearest"), x, y, batch_x, batch_y).indices;
}

Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x,
                               const Tensor& batch_y) {
  return search(Checks("reference::nearest_with_distances"), x, y, batch_x, batch_y);
}

// The slope of |x - y|^2 is 2 (x - y) in x, and the opposite in y.
NearestGrads nearest_backward(const Tensor& ddistances, const Tensor& x, const Tensor& y,
                              const Tensor& batch_x, const Tensor& batch_y) {
  constexpr Checks check("reference::nearest_backward");
  const auto chosen = search(check, x, y, batch_x, batch_y).indices.to_vector<int64_t>();
  const Shape one_for_each_query{x.size(0)};
  check.that(ddistances.defined() && ddistances.shape() == one_for_each_query, "ddistances must be ",
             one_for_each_query, ", but is ", about(ddistances));
  const std::vector<double> weights = ddistances.to_vector<double>();
  const Eigen::MatrixXd queries = points_of(check, "x", x);
  const Eigen::MatrixXd points = points_of(check, "y", y);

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
