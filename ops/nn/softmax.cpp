#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/nn.h>
#include <backreel/reductions.h>

#include <limits>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/rows.h"
#include "ops/nn/softmax_params.h"

namespace backreel {
namespace {

using namespace detail;

Tensor along(const Checks& check, const Tensor& x, int dim, bool take_log) {
  const Span span(check.op());
  check.floating("the input", x);
  if (const int axis = check.axis(dim, x); axis != x.dim() - 1) {
    return along(check, x.transpose(axis, -1), -1, take_log).transpose(axis, -1).contiguous();
  }
  const Tensor in = aligned(x);
  const Tensor out = allocate_like(x, x.shape());
  for_each_row(x, Softmax{x.dtype(), take_log, in.raw_data(), out.raw_data()});

  const auto backward = [take_log](const BackwardContext& context) -> Tensors {
    const Tensor scores = aligned(context.saved(0));
    const Tensor dy = aligned(context.grad());
    const Tensor dx = allocate_like(dy, dy.shape());
    for_each_row(dy, SoftmaxGradient{dy.dtype(), take_log, scores.raw_data(), dy.raw_data(), dx.raw_data()});
    return {dx};
  };
  return record(check.op(), {.inputs = {x}, .outputs = {out}, .saved = {x}, .backward = backward})[0];
}

}  // namespace

Tensor softmax(const Tensor& x, int dim) { return along(Checks("softmax"), x, dim, false); }
Tensor log_softmax(const Tensor& x, int dim) { return along(Checks("log_softmax"), x, dim, true); }

Tensor logsumexp(const Tensor& x, int dim, bool keepdim) {
  constexpr Checks check("logsumexp");
  const Span span(check.op());
  check.floating("the input", x);
  const int axis = check.axis(dim, x);
  const Tensor wide = x.to(wide_dtype(x.dtype()));
  if (x.size(axis) == 0) return log(sum(wide, axis, keepdim)).to(x.dtype());
  // Subtracting an infinite maximum from itself would give NaN.
  const Tensor row_max = max(wide.detach(), axis, true).values;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Tensor shift = where(abs(row_max) < kInfinity, row_max, 0);
  const Tensor total = log(sum(exp(wide - shift), axis, true)) + shift;
  // No gradient reaches a row that is all -inf.
  const Tensor result = where(row_max == -kInfinity, row_max, total).to(x.dtype());
  return keepdim ? result : result.squeeze(axis);
}

}  // namespace backreel
