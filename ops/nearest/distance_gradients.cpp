#include "ops/nearest/distance_gradients.h"

#include <backreel/autograd.h>

#include <algorithm>

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/indexing/gather.h"
#include "ops/nearest/distance_gradients_params.h"
#include "ops/nearest/search.h"

namespace backreel::detail {
namespace {

// Of the N x k x F terms of y's gradient, only this many are in memory at once.
constexpr int64_t kChunkElements = 1 << 24;

Tensor query_gradient(const NeighbourPairs& pairs, const Tensor& x) {
  Tensor dx = allocate(x.shape(), wide_dtype(x.dtype()), x.device());
  if (dx.numel() > 0) launch(x.device(), QueryGradientParams{.pairs = pairs, .dx = dx.raw_data()});
  return dx;
}

Tensor point_gradient(const Checks& check, const NeighbourPairs& pairs, const Tensor& y) {
  Tensor dy = filled(y.shape(), wide_dtype(y.dtype()), y.device(), 0);
  if (dy.numel() == 0) return dy;
  const int64_t count = pairs.queries * pairs.k;
  const int64_t step = divide_up(kChunkElements, pairs.features);
  for (int64_t first = 0; first < count; first += step) {
    const Range chunk{first, std::min(first + step, count)};
    const Tensor terms = allocate({chunk.size(), pairs.features}, dy.dtype(), y.device());
    const Tensor rows = allocate({chunk.size()}, i64, y.device());
    launch(y.device(),
           PointTermsParams{
               .pairs = pairs, .chunk = chunk, .terms = terms.raw_data(), .rows = rows.data<int64_t>()});
    dy = scatter_add(check, dy, terms, 0, rows, Indices::per_slice);
  }
  return dy;
}

// In the distances' dtype, so that 16-bit points are rounded only at the end.
Tensors distance_gradients(const Checks& check, MetricId metric, const BackwardContext& context) {
  const Tensor x = dense(context.saved(0));
  const Tensor y = dense(context.saved(1));
  const Tensor indices = dense(context.saved(2));
  const Tensor weights = dense(context.grad());
  Tensor angles;
  if (metric == MetricId::cosine && indices.numel() > 0) {
    angles = allocate({indices.numel(), int64_t{sizeof(Angle)}}, u8, x.device());
  }
  const NeighbourPairs pairs{.dtype = x.dtype(),
                             .metric = metric,
                             .x = x.raw_data(),
                             .y = y.raw_data(),
                             .queries = x.size(0),
                             .points = y.size(0),
                             .features = x.dim() == 1 ? 1 : x.size(1),
                             .k = indices.dim() == 1 ? 1 : indices.size(1),
                             .indices = indices.data<int64_t>(),
                             .weights = weights.raw_data(),
                             .angles = static_cast<Angle*>(data_or_null(angles))};
  if (angles.defined()) launch(x.device(), AnglesParams{pairs});

  Tensors grads(2);
  if (context.needs(0)) grads[0] = query_gradient(pairs, x).to(context.grad_dtype(0));
  if (context.needs(1)) grads[1] = point_gradient(check, pairs, y).to(context.grad_dtype(1));
  return grads;
}

}  // namespace

Tensor record_distances(const Checks& check, const Tensor& x, const Tensor& y, Metric metric,
                        const Knn& found) {
  const auto backward = [check, id = id_of(check, metric)](const BackwardContext& context) {
    return distance_gradients(check, id, context);
  };
  return record(check.op(), {.inputs = {x, y},
                             .outputs = {found.distances},
                             .saved = {x, y, found.indices},
                             .backward = backward})[0];
}

}  // namespace backreel::detail
