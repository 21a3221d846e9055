#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/nearest.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/elementwise/scaled_gradient.h"
#include "ops/indexing/gather.h"
#include "ops/nearest/nearest_params.h"

namespace backreel {
namespace {

using namespace detail;

enum class Wanted { indices, indices_and_distances };

int64_t feature_count(const Checks& check, std::string_view role, const Tensor& points) {
  check.that(points.dim() == 1 || points.dim() == 2, role, " must be [rows, F] or [rows], but is ",
             about(points));
  return points.dim() == 1 ? 1 : points.size(1);
}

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

Nearest search(const Checks& check, const Tensor& x, const Tensor& y, const Tensor& batch_x,
               const Tensor& batch_y, const NearestOptions& options, Wanted wanted) {
  check.floating("x", x);
  check.alike("x", x, "y", y);
  const int64_t features = feature_count(check, "x", x);
  check.that(features == feature_count(check, "y", y),
             "x and y must have the same number of features, but are ", about(x), " and ", about(y));
  check.that(x.size(0) == 0 || y.size(0) > 0, "y must have a row to choose, but is ", about(y));
  const IndexArgument ids_x = batch_argument(check, "batch_x", batch_x, x);
  const IndexArgument ids_y = batch_argument(check, "batch_y", batch_y, y);

  const Tensor queries = dense(x);
  const Tensor points = dense(y);
  Nearest found{.squared_distances = {}, .indices = allocate({x.size(0)}, i64, x.device())};
  if (wanted == Wanted::indices_and_distances) {
    found.squared_distances = allocate({x.size(0)}, wide_dtype(x.dtype()), x.device());
  }
  NearestParams params{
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
      .out = found.indices.data<int64_t>(),
      .distances = data_or_null(found.squared_distances),
      .direct = options.direct};

  if (ids_x.is_on_host()) check_ids(params.batch_x);
  if (ids_y.is_on_host()) check_ids(params.batch_y);
  if (ids_x.is_on_host() && ids_y.is_on_host()) check_every_query_has_candidates(params);
  params.batch_x.ids = ids_x.view();
  params.batch_y.ids = ids_y.view();
  launch(x.device(), params);
  return found;
}

// In the distances' dtype, so that 16-bit points are rounded only at the end.
Tensors distance_gradients(const Checks& check, const BackwardContext& context) {
  const Tensor& x = context.saved(0);
  const Tensor& y = context.saved(1);
  const Tensor& indices = context.saved(2);
  const DType wide = wide_dtype(x.dtype());
  const Tensor neighbours = gather_along(check, y, 0, indices, Indices::per_slice, x.shape());
  const Tensor weights = 2 * (x.dim() == 1 ? context.grad() : context.grad().unsqueeze(1));
  const Tensor dx =
      scaled_gradient(weights.expand(x.shape()), ScaleGradient::By::factor, x.to(wide) - neighbours.to(wide));

  Tensors grads(2);
  if (context.needs(0)) grads[0] = dx.to(context.grad_dtype(0));
  if (context.needs(1)) {
    const Tensor zeros = filled(y.shape(), wide, y.device(), 0);
    grads[1] = scatter_add(check, zeros, -dx, 0, indices, Indices::per_slice).to(context.grad_dtype(1));
  }
  return grads;
}

}  // namespace

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y,
               const NearestOptions& options) {
  const Span span("nearest");
  return search(Checks("nearest"), x, y, batch_x, batch_y, options, Wanted::indices).indices;
}

Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y,
                               const NearestOptions& options) {
  static constexpr Checks check("nearest_with_distances");
  const Span span(check.op());
  const auto [distances, indices] =
      search(check, x, y, batch_x, batch_y, options, Wanted::indices_and_distances);
  const auto backward = [](const BackwardContext& context) { return distance_gradients(check, context); };
  const Tensors tracked = record(
      check.op(), {.inputs = {x, y}, .outputs = {distances}, .saved = {x, y, indices}, .backward = backward});
  return {.squared_distances = tracked[0], .indices = indices};
}

}  // namespace backreel
