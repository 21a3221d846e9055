#include "ops/nearest/distance_gradients.h"

#include <backreel/autograd.h>
#include <backreel/elementwise.h>

#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/scaled_gradient.h"
#include "ops/indexing/gather.h"

namespace backreel::detail {
namespace {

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

Tensor record_distances(const Checks& check, const Tensor& x, const Tensor& y, Metric /*metric*/,
                        const Knn& found) {
  const auto backward = [check](const BackwardContext& context) {
    return distance_gradients(check, context);
  };
  return record(check.op(), {.inputs = {x, y},
                             .outputs = {found.distances},
                             .saved = {x, y, found.indices},
                             .backward = backward})[0];
}

}  // namespace backreel::detail
