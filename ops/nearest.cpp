#include <backreel/nearest.h>

#include "backends.h"
#include "copy.h"
#include "index_argument.h"
#include "nearest_kernel.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("nearest");

int64_t feature_count(std::string_view role, const Tensor& points) {
  check.that(points.dim() == 1 || points.dim() == 2, role, " must be [rows, F] or [rows], but is ",
             about(points));
  return points.dim() == 1 ? 1 : points.size(1);
}

IndexArgument batch_argument(std::string_view role, const Tensor& batch, const Tensor& points) {
  check.that(!batch.defined() || batch.shape() == Shape{points.size(0)}, role,
             " must have one id for each row of ", about(points), ", but is ", about(batch));
  return {check, role, batch, points.device()};
}

void check_ids(const BatchIds& batch) {
  if (batch.ids.data == nullptr) return;
  for (int64_t row = 0; row < batch.rows; ++row) batch.check(row);
}

void check_every_query_has_candidates(const NearestKernel& kernel) {
  for (int64_t query = 0; query < kernel.batch_x.rows;
       query = kernel.batch_x.rows_with(kernel.batch_x[query]).end) {
    kernel.candidates(query);
  }
}

}  // namespace

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y) {
  check.floating("x", x);
  check.alike("x", x, "y", y);
  const int64_t features = feature_count("x", x);
  check.that(features == feature_count("y", y), "x and y must have the same number of features, but are ",
             about(x), " and ", about(y));
  check.that(x.size(0) == 0 || y.size(0) > 0, "y must have a row to choose, but is ", about(y));
  const IndexArgument ids_x = batch_argument("batch_x", batch_x, x);
  const IndexArgument ids_y = batch_argument("batch_y", batch_y, y);

  const Tensor queries = dense(x);
  const Tensor points = dense(y);
  Tensor out = allocate({x.size(0)}, i64, x.device());
  NearestKernel kernel{
      .dtype = x.dtype(),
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
      .no_candidates = ids_x.sink("every id in batch_x needs a row in y, but id {} (row {} of x) has none"),
      .out = out.data<int64_t>()};

  if (ids_x.is_on_host()) check_ids(kernel.batch_x);
  if (ids_y.is_on_host()) check_ids(kernel.batch_y);
  if (ids_x.is_on_host() && ids_y.is_on_host()) check_every_query_has_candidates(kernel);
  kernel.batch_x.ids = ids_x.view();
  kernel.batch_y.ids = ids_y.view();
  launch(x.device(), kernel);
  return out;
}

}  // namespace backreel
