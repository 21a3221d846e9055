#include "ops/nearest/search.h"

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/nearest/distance_gradients.h"

namespace backreel::detail {
namespace {

IndexArgument batch_argument(const Checks& check, std::string_view role, const Tensor& batch,
                             const Tensor& points) {
  check.that(!batch.defined() || batch.shape() == Shape{points.size(0)}, role,
             " must have one id for each row of ", about(points), ", but is ", about(batch));
  return {check, role, batch, points.device()};
}

void check_ids(const BatchIds& batch) {
  if (batch.ids.data == nullptr) return;
  for (int64_t row = 0; row < batch.rows; ++row) batch.check(row);
}

void check_every_query_has_candidates(const NearestParams& params) {
  for (int64_t query = 0; query < params.batch_x.rows;
       query = params.batch_x.rows_with(params.batch_x[query]).end) {
    params.candidates(query);
  }
}

}  // namespace

int64_t feature_count(const Checks& check, std::string_view role, const Tensor& points) {
  check.floating(role, points);
  check.that(points.dim() == 1 || points.dim() == 2, role, " must be [rows, F] or [rows], but is ",
             about(points));
  return points.dim() == 1 ? 1 : points.size(1);
}

MetricId id_of(const Checks& check, Metric metric) {
  switch (metric) {
    case Metric::euclidean: return MetricId::euclidean;
    case Metric::inner_product: return MetricId::inner_product;
    case Metric::cosine: return MetricId::cosine;
  }
  check.fail("metric must be one of Metric's values, but is ", static_cast<int>(metric));
}

Knn search_neighbours(const Checks& check, const Tensor& x, const Tensor& y, const SearchRequest& request) {
  const KnnOptions& options = request.options;
  const bool needs_points = !request.k.has_value();
  const int64_t k = request.k.value_or(1);
  const int64_t features = feature_count(check, "x", x);
  check.alike("x", x, "y", y);
  check.that(features == feature_count(check, "y", y),
             "x and y must have the same number of features, but are ", about(x), " and ", about(y));
  check.that(!needs_points || x.size(0) == 0 || y.size(0) > 0, "y must have a row to choose, but is ",
             about(y));
  check.that(k >= 0, "k must not be negative, but is ", k);
  check.that(std::min(k, y.size(0)) <= kMaxNeighbours, "k may be at most ", kMaxNeighbours, ", but is ", k);
  const IndexArgument ids_x = batch_argument(check, "batch_x", options.batch_x, x);
  const IndexArgument ids_y = batch_argument(check, "batch_y", options.batch_y, y);

  const Tensor queries = dense(x);
  const Tensor points = dense(y);
  const Shape shape = needs_points ? Shape{x.size(0)} : Shape{x.size(0), k};
  check.size(shape);
  Knn found{.distances = {}, .indices = allocate(shape, i64, x.device())};
  if (request.with_distances) found.distances = allocate(shape, wide_dtype(x.dtype()), x.device());
  NearestParams params{
      .dtype = x.dtype(),
      .metric = id_of(check, options.metric),
      .exclude_self = options.exclude_self,
      .direct = options.direct,
      .needs_points = needs_points,
      .x = queries.raw_data(),
      .y = points.raw_data(),
      .features = features,
      .batch_x = {.ids = ids_x.host_view(),
                  .rows = x.size(0),
                  .negative = ids_x.sink("batch_x must not be negative, but batch_x[{}] is {}"),
                  .unsorted = ids_x.sink("batch_x must be sorted, but batch_x[{}] is {} after {}")},
      .batch_y = {.ids = ids_y.host_view(),
                  .rows = y.size(0),
                  .negative = ids_y.sink("batch_y must not be negative, but batch_y[{}] is {}"),
                  .unsorted = ids_y.sink("batch_y must be sorted, but batch_y[{}] is {} after {}")},
      .k = k,
      .no_points = ids_x.sink("every id in batch_x needs a row in y, but id {} (row {} of x) has none"),
      .prepared = data_or_null(request.prepared),
      .series = request.series,
      .out = found.indices.data<int64_t>(),
      .distances = data_or_null(found.distances)};

  if (ids_x.is_on_host()) check_ids(params.batch_x);
  if (ids_y.is_on_host()) check_ids(params.batch_y);
  if (needs_points && ids_x.is_on_host() && ids_y.is_on_host()) check_every_query_has_candidates(params);
  params.batch_x.ids = ids_x.view();
  params.batch_y.ids = ids_y.view();
  if (k > 0) launch(x.device(), params);
  if (request.with_distances) found.distances = record_distances(check, x, y, options.metric, found);
  return found;
}

}  // namespace backreel::detail
