#include <backreel/autograd.h>
#include <backreel/elementwise.h>

#include <algorithm>
#include <array>
#include <optional>

#include "autograd/accumulated_grad.h"
#include "autograd/record_one.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/swiglu_params.h"

namespace backreel {
namespace {

using namespace detail;

// As a matrix of this shape with adjacent columns: a view if the layout allows, or else a copy.
Tensor as_matrix(const Tensor& tensor, const Shape& shape) {
  const std::optional<Shape> strides = reshaped_strides(tensor.shape(), tensor.strides(), shape);
  if (strides && ((*strides)[1] == 1 || shape[1] == 1)) return view_of(tensor, shape, *strides);
  return view_of(dense(tensor), shape, dense_strides(shape));
}

// The gradients of two halves of one tensor are again two halves, so that `split` need not copy them.
Tensors allocate_gradients(const Tensor& grad, const Tensor& gate, const Tensor& up) {
  const int last = gate.dim() - 1;
  const TensorImpl& left = TensorImpl::of(gate);
  const TensorImpl& right = TensorImpl::of(up);
  if (last < 0 || left.storage != right.storage || right.offset - left.offset != gate.size(last)) {
    return {allocate_like(grad, grad.shape()), reuse_or_allocate(grad)};
  }
  const int64_t width = gate.size(last);
  const Tensor both = allocate_like(grad, with_size(grad.shape(), last, 2 * width));
  return {narrow(both, last, 0, width), narrow(both, last, width, width)};
}

Tensors swiglu_backward(const BackwardContext& context) {
  Tensors grads = allocate_gradients(context.grad(), context.saved(0), context.saved(1));
  std::array operands{context.grad(), context.saved(0), context.saved(1), grads[0], grads[1]};
  const int64_t count = context.grad().numel();
  if (count == 0) return grads;

  const int64_t width = std::ranges::all_of(operands, &Tensor::is_contiguous) ? count : grads[0].size(-1);
  for (Tensor& operand : operands) operand = as_matrix(operand, {count / width, width});
  const auto rows = [&](size_t i) {
    return SwigluGradientParams::Rows{operands[i].raw_data(), operands[i].strides()[0]};
  };
  launch(grads[0].device(), SwigluGradientParams{grads[0].dtype(), count / width, width, rows(0), rows(1),
                                                 rows(2), rows(3), rows(4)});
  return grads;
}

}  // namespace

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  constexpr Checks check("swiglu");
  const Span span(check.op());
  check.floating("gate", gate);
  check.alike("gate", gate, "up", up);
  if (gate.shape() != up.shape()) {
    const Shape shape = check.broadcast(gate.shape(), up.shape());
    return swiglu(gate.expand(shape), up.expand(shape));
  }
  Tensor out = allocate_like(gate, gate.shape());
  map_into(out, Swiglu{gate.dtype()}, gate, up);
  return record_one(check.op(), {gate, up}, std::move(out), {gate, up}, swiglu_backward);
}

}  // namespace backreel
