#include <backreel/reference.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "host_values.h"

namespace backreel::reference {
namespace {

constexpr Checks check("reference::nearest");

// Column-major, so that one feature of many points is one vector.
Eigen::MatrixXd points_of(std::string_view role, const Tensor& points) {
  check.that(points.defined() && (points.dim() == 1 || points.dim() == 2), role,
             " must be [rows, F] or [rows], but is ", about(points));
  return HostMatrix(points.dim() == 1 ? points.detach().unsqueeze(1) : points).matrix();
}

std::vector<int64_t> ids_of(std::string_view role, const Tensor& batch, int64_t rows) {
  std::vector<int64_t> ids = integers_or(check, role, batch, {rows}, 0);
  check.that(std::ranges::is_sorted(ids) && (ids.empty() || ids.front() >= 0), role,
             " must be sorted and not negative, but is ", batch);
  return ids;
}

}  // namespace

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y) {
  const Eigen::MatrixXd queries = points_of("x", x);
  const Eigen::MatrixXd points = points_of("y", y);
  check.that(queries.cols() == points.cols(), "x and y must have one F, but are ", about(x), " and ",
             about(y));
  const std::vector<int64_t> query_ids = ids_of("batch_x", batch_x, queries.rows());
  const std::vector<int64_t> point_ids = ids_of("batch_y", batch_y, points.rows());

  std::vector<int64_t> answers;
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
    answers.push_back(first + (std::ranges::min_element(all, is_nearer) - all.begin()));
  }
  return tensor(answers);
}

}  // namespace backreel::reference
