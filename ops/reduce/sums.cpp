#include "ops/reduce/sums.h"

#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/reductions.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/reduce_params.h"

namespace backreel {
namespace detail {
namespace {

Tensor sum_over(const Tensor& x, const AxisSplit& split, const Shape& out_shape, DType float_dtype,
                double divisor = 1) {
  const Tensor in = dense(x);
  Tensor out = allocate(out_shape, is_floating_point(x.dtype()) ? float_dtype : i64, x.device());
  if (out.numel() == 0) return out;
  const Sum sum{.dtype = x.dtype(),
                .in = in.raw_data(),
                .out_dtype = out.dtype(),
                .out = out.raw_data(),
                .divisor = divisor};
  launch(x.device(), ReduceParams<Sum>{sum, split.outer, split.length, split.inner});
  return out;
}

enum class Kind { sum, mean };

// Along `dim`, or of all elements if there is none.
Tensor total(Kind kind, const Tensor& x, std::optional<int> dim = {}, bool keepdim = false) {
  const Checks check(kind == Kind::sum ? "sum" : "mean");
  check.defined("the input", x);
  if (kind == Kind::mean) check.floating("the input", x);
  if (x.dtype() != boolean) check.numeric("the input", x);
  const Span span(check.op());
  const int axis = dim ? check.axis(*dim, x) : 0;
  const AxisSplit split = dim ? split_at(x.shape(), axis) : AxisSplit{1, x.numel(), 1};
  const Shape kept = dim ? with_size(x.shape(), axis, 1) : Shape{};
  const double divisor = kind == Kind::mean ? static_cast<double>(split.length) : 1;

  const Tensor out =
      sum_over(x, split, dim && !keepdim ? without_axis(kept, axis) : kept, x.dtype(), divisor);
  const auto backward = [divisor, kept](const BackwardContext& context) -> Tensors {
    const Tensor share = divisor == 1 ? context.grad() : context.grad() / divisor;
    return {share.reshape(kept).expand(context.shape(0))};
  };
  return record(check.op(), {.inputs = {x}, .outputs = {out}, .backward = backward})[0];
}

}  // namespace

Tensor sum_to(const Tensor& grad, const Shape& shape, DType dtype) {
  if (grad.shape() == shape) return grad;

  // The summed axes are brought together, so that a 16-bit gradient is rounded only once. Usually they
  // already are, and nothing is copied.
  const int added = grad.dim() - static_cast<int>(shape.size());
  std::vector<int> order;
  std::vector<int> trailing;
  AxisSplit split{.outer = 1, .length = 1, .inner = 1};
  bool past_first_summed = false;
  for (int axis = 0; axis < grad.dim(); ++axis) {
    const int64_t size = grad.size(axis);
    if (size != (axis < added ? 1 : shape[axis - added])) {
      past_first_summed = true;
      split.length *= size;
      order.push_back(axis);
    } else {
      (past_first_summed ? split.inner : split.outer) *= size;
      (past_first_summed ? trailing : order).push_back(axis);
    }
  }
  if (!past_first_summed) return grad.reshape(shape);
  order.insert(order.end(), trailing.begin(), trailing.end());
  return sum_over(grad.permute(order), split, shape, dtype);
}

}  // namespace detail

using detail::Kind;

Tensor sum(const Tensor& x) { return total(Kind::sum, x); }
Tensor sum(const Tensor& x, int dim, bool keepdim) { return total(Kind::sum, x, dim, keepdim); }
Tensor mean(const Tensor& x) { return total(Kind::mean, x); }
Tensor mean(const Tensor& x, int dim, bool keepdim) { return total(Kind::mean, x, dim, keepdim); }

}  // namespace backreel
