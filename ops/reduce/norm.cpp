#include <backreel/autograd.h>
#include <backreel/reductions.h>

#include <cmath>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/layout.h"
#include "ops/common/rows.h"
#include "ops/reduce/norm_params.h"

namespace backreel {
namespace {

using namespace detail;

// The row kernels work along the last axis. These two move an axis there and back. Not recorded.
Tensor as_rows(const Tensor& tensor, int axis) { return aligned(tensor.detach().transpose(axis, -1)); }
Tensor from_rows(const Tensor& rows, int axis) { return dense(rows.transpose(axis, -1)); }

Tensor normalized(const Tensor& x, int axis, double eps, const Tensor& factors = {}) {
  const Tensor in = as_rows(x, axis);
  const Tensor out = allocate_like(in, in.shape());
  for_each_row(in, Normalize{x.dtype(), in.raw_data(), eps, data_or_null(factors), out.raw_data()});
  return from_rows(out, axis);
}

}  // namespace

Tensor norm(const Tensor& x, int dim, bool keepdim) {
  constexpr Checks check("norm");
  const Span span(check.op());
  check.floating("the input", x);
  const int axis = check.axis(dim, x);
  const Shape kept = with_size(x.shape(), axis, 1);
  const Tensor out = allocate_like(x, keepdim ? kept : without_axis(kept, axis));
  if (out.numel() > 0) {
    const Tensor in = dense(x);
    const auto [outer, length, inner] = split_at(x.shape(), axis);
    launch(x.device(), ReduceParams<Norm>{{x.dtype(), in.raw_data(), out.raw_data()}, outer, length, inner});
  }
  const auto backward = [axis, kept](const BackwardContext& context) -> Tensors {
    return {normalized(context.saved(0), axis, 0, as_rows(context.grad().reshape(kept), axis))};
  };
  return record(check.op(), {.inputs = {x}, .outputs = {out}, .saved = {x}, .backward = backward})[0];
}

Tensor normalize(const Tensor& x, int dim, double eps) {
  constexpr Checks check("normalize");
  const Span span(check.op());
  check.floating("the input", x);
  const int axis = check.axis(dim, x);
  check.that(eps >= 0 && std::isfinite(eps), "eps must be finite and 0 or more, but is ", eps);
  notify_scalars(eps);
  const Tensor out = normalized(x, axis, eps);

  const auto backward = [axis, eps](const BackwardContext& context) -> Tensors {
    const Tensor in = as_rows(context.saved(0), axis);
    const Tensor dy = as_rows(context.grad(), axis);
    const Tensor dx = allocate_like(in, in.shape());
    for_each_row(in, NormalizeGradient{in.dtype(), in.raw_data(), eps, dy.raw_data(), dx.raw_data()});
    return {from_rows(dx, axis)};
  };
  return record(check.op(), {.inputs = {x}, .outputs = {out}, .saved = {x}, .backward = backward})[0];
}

}  // namespace backreel
