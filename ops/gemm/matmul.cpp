#include <backreel/autograd.h>
#include <backreel/matmul.h>

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "autograd/record_one.h"
#include "autograd/tape.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/gemm/gemm.h"
#include "ops/reduce/sums.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("matmul");

// How the right operand of a product is given. Its gradient is formed in the same layout.
enum class Layout {
  k_by_n,   // [k, n], for a left operand [..., k].
  n_by_k,   // Its transpose.
  batched,  // [batch, k, n], for a left operand [batch, m, k].
};

// [..., width] as [rows, width]. It records nothing, so a GEMM adds straight to the gradient of x itself.
Tensor as_matrix(const Tensor& x) {
  if (x.dim() == 2) return x;
  const Shape shape{element_count(without_axis(x.shape(), x.dim() - 1)), x.size(-1)};
  const std::optional<Shape> strides = reshaped_strides(x.shape(), x.strides(), shape);
  return strides ? view_of(x, shape, *strides) : view_of(copy_of(x), shape, dense_strides(shape));
}

// The addend is dense, and like the result. It is overwritten if nobody else holds it.
Tensor gemm(const Tensor& a, const Tensor& b, const Shape& shape, DType dtype, const Tensor& addend) {
  Tensor out = addend.defined() && is_reusable(addend) ? addend : allocate(shape, dtype, a.device());
  gemm_into(out, a, b, addend);
  return out;
}

Tensors gemm_backward(const BackwardContext& context, Layout layout) {
  const Tensor dy = layout == Layout::batched ? context.grad() : as_matrix(context.grad());
  const Tensor& a = context.saved(0);
  const auto gradient = [&](size_t input, const Tensor& left, const Tensor& right) {
    const DType dtype = accumulation_dtype(context, input);
    return gemm(left, right, context.shape(input), dtype, take_accumulated_grad(context, input, dtype));
  };
  Tensors grads(3);
  if (context.needs(0)) grads[0] = gradient(0, dy, transposed(context.saved(1)));
  if (context.needs(1)) {
    grads[1] = layout == Layout::n_by_k ? gradient(1, transposed(dy), a) : gradient(1, transposed(a), dy);
  }
  if (context.needs(2)) {
    const DType dtype = context.grad_dtype(2);
    grads[2] = sum_to(context.grad(), context.shape(2), dtype).to(dtype);
  }
  return grads;
}

// Dense, and broadcast to the shape.
Tensor whole_addend(const Tensor& addend, const Shape& shape) {
  if (!addend.defined() || addend.shape() == shape) return dense(addend);
  Tensor whole = allocate_like(addend, shape);
  copy_into(whole, addend);
  return whole;
}

// With 16-bit inputs, an f32 addend is added before the result is rounded.
Tensor tracked_gemm(const Checks& op, const Tensor& a, const Tensor& b, Layout layout,
                    const Tensor& addend = {}) {
  const Tensor right = layout == Layout::n_by_k ? transposed(b) : b;
  const Shape shape = with_size(a.shape(), a.dim() - 1, right.size(-1));
  op.size(shape);
  const Tensor left = layout == Layout::batched ? a : as_matrix(a);
  const DType dtype = addend.defined() ? addend.dtype() : a.dtype();
  Tensor out = gemm(left, right, shape, dtype, whole_addend(addend, shape)).to(a.dtype());
  return record_one(op.op(), {a, b, addend}, std::move(out), {keep_for(b, left), keep_for(a, right)},
                    [layout](const BackwardContext& context) { return gemm_backward(context, layout); });
}

// For a [..., k] and b [k, n]. Where b is the transpose of a tracked matrix, the gradient goes straight to
// that matrix, as it does from `linear`.
Tensor times_matrix(const Checks& op, const Tensor& a, const Tensor& b, const Tensor& addend = {}) {
  const ViewInfo* view = is_tracked(b) ? TensorImpl::of(b).source.record->view_info.get() : nullptr;
  if (view == nullptr || view->strides != Shape{1, b.size(0)} ||
      signature_at(view->base).shape != reversed(b.shape())) {
    return tracked_gemm(op, a, b, Layout::k_by_n, addend);
  }
  const Tensor weight = transposed(b);
  TensorImpl::of(weight).requires_grad = true;
  TensorImpl::of(weight).source = view->base;
  return tracked_gemm(op, a, weight, Layout::n_by_k, addend);
}

Shape batch_axes(const Tensor& matrices) {
  return without_axis(without_axis(matrices.shape(), matrices.dim() - 1), matrices.dim() - 2);
}

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

// Broadcasts without repeating an operand: a batch axis that only a has joins its rows, and one that only b
// has joins its columns. The GEMMs then also sum the gradients over those axes.
Tensor matmul_folded(const Tensor& a, const Tensor& b, const Shape& batch) {
  const int rank = static_cast<int>(batch.size());
  const auto at_full_rank = [rank](Tensor x) {
    while (x.dim() < rank + 2) x = x.unsqueeze(0);
    return x;
  };
  const Tensor left = at_full_rank(a);
  const Tensor right = at_full_rank(b);

  // The axes in the order of the result's three.
  std::array<std::vector<int>, 3> groups;
  for (int axis = 0; axis < rank; ++axis) {
    if (left.size(axis) == right.size(axis)) {
      groups[0].push_back(axis);
    } else {
      groups[right.size(axis) == 1 ? 1 : 2].push_back(axis);
    }
  }
  groups[1].push_back(rank);
  groups[2].push_back(rank + 1);
  const Shape shape = with_matrix(batch, a.size(-2), b.size(-1));
  std::array<int64_t, 3> sizes{1, 1, 1};
  std::vector<int> order;
  std::vector<int> inverse(rank + 2);
  Shape unfolded;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const int axis : groups[group]) {
      sizes[group] *= shape[axis];
      inverse[axis] = static_cast<int>(order.size());
      order.push_back(axis);
      unfolded.push_back(shape[axis]);
    }
  }

  // That order suits each operand, whose k stands where the other's m or n does.
  const auto [count, rows, columns] = sizes;
  const Tensor folded_left = left.permute(order).reshape({count, rows, a.size(-1)});
  const Tensor folded_right = right.permute(order).reshape({count, a.size(-1), columns});
  const Tensor product = tracked_gemm(check, folded_left, folded_right, Layout::batched);
  return product.reshape(unfolded).permute(inverse).contiguous();
}

Tensor matmul_matrices(const Tensor& a, const Tensor& b) {
  // One tall GEMM, whose gradient for b needs no sum over the batch.
  if (b.dim() == 2) return times_matrix(check, a, b);
  const Shape batch = check.broadcast(batch_axes(a), batch_axes(b));
  const Shape shape = with_matrix(batch, a.size(-2), b.size(-1));
  check.size(shape);
  const int64_t count = element_count(batch);
  // Folding may copy the operands and the result, which pays once their repeats would be larger.
  const double repeated = static_cast<double>(count) * a.size(-1) * (a.size(-2) + b.size(-1));
  if (repeated > 2.0 * (a.numel() + b.numel() + element_count(shape))) return matmul_folded(a, b, batch);
  const auto stacked = [&](const Tensor& x) {
    return x.expand(with_matrix(batch, x.size(-2), x.size(-1))).reshape({count, x.size(-2), x.size(-1)});
  };
  const Tensor left = stacked(a);
  return tracked_gemm(check, left, stacked(b), Layout::batched).reshape(shape);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Span span(check.op());
  check.floating("a", a);
  check.alike("a", a, "b", b);
  check.that(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2),
             "a must be [..., m, k] and b [..., k, n], but they are ", about(a), " and ", about(b));
  const Tensor left = a.dim() == 1 ? a.unsqueeze(0) : a;
  const Tensor right = b.dim() == 1 ? b.unsqueeze(1) : b;
  Tensor out = matmul_matrices(left, right);
  if (a.dim() == 1) out = out.squeeze(-2);
  return b.dim() == 1 ? out.squeeze(-1) : out;
}

Tensor addmm(const Tensor& addend, const Tensor& a, const Tensor& b) {
  constexpr Checks kAddmm("addmm");
  const Span span(kAddmm.op());
  kAddmm.floating("a", a);
  kAddmm.alike("a", a, "b", b);
  kAddmm.parameter("a", a, "the addend", addend);
  kAddmm.that(a.dim() >= 2 && b.dim() == 2 && a.size(-1) == b.size(0),
              "a must be [..., m, k] and b [k, n], but they are ", about(a), " and ", about(b));
  const Shape shape = with_size(a.shape(), a.dim() - 1, b.size(1));
  kAddmm.size(shape);
  kAddmm.that(broadcast_strides(addend.shape(), addend.strides(), shape).has_value(),
              "the addend must broadcast to the product, which is ", shape, ", but is ", about(addend));
  return times_matrix(kAddmm, a, b, addend);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  constexpr Checks kLinear("linear");
  const Span span(kLinear.op());
  kLinear.floating("x", x);
  kLinear.alike("x", x, "the weight", weight);
  kLinear.that(x.dim() > 0 && weight.dim() == 2 && x.size(-1) == weight.size(1),
               "x must be [..., in] and the weight [out, in], but they are ", about(x), " and ",
               about(weight));
  if (bias.defined()) {
    kLinear.parameter("x", x, "the bias", bias);
    kLinear.that(bias.shape() == Shape{weight.size(0)}, "the bias must be [out] for the weight ",
                 about(weight), ", but is ", about(bias));
  }
  return tracked_gemm(kLinear, x, weight, Layout::n_by_k, bias);
}

}  // namespace backreel
