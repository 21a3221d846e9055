#pragma once

#include <backreel/knn.h>

#include <optional>

#include "core/tensor/checks.h"
#include "ops/nearest/nearest_params.h"

// The search behind `nearest`, `knn` and `KnnIndex`.
namespace backreel::detail {

struct SearchRequest {
  // Without it the results are [N], as `nearest` gives them, and a query with no point is an error.
  std::optional<int64_t> k = std::nullopt;
  KnnOptions options = {};
  bool with_distances = true;
  Tensor prepared = {};  // By PrepareParams, from y.
  const SearchSeries* series = nullptr;
};

// Checks that the points are [rows, F] or [rows], of a floating dtype, and returns F.
int64_t feature_count(const Checks& check, std::string_view role, const Tensor& points);

MetricId id_of(const Checks& check, Metric metric);

// Checks its arguments, and records the gradient of any distances.
Knn search_neighbours(const Checks& check, const Tensor& x, const Tensor& y, const SearchRequest& request);

}  // namespace backreel::detail
