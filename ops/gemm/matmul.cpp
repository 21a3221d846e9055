#include <backreel/autograd.h>
#include <backreel/matmul.h>

#include <array>
#include <vector>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/gemm/matmul_params.h"
#include "ops/gemm/matrix_operand.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("matmul");
constexpr Checks kAddmm("addmm");

// Both 2-D, or both 3-D with one batch size. An addend is dense, and like the result. It is overwritten if
// nobody else holds it.
Tensor gemm(const Tensor& a, const Tensor& b, DType out_dtype, const Tensor& addend) {
  const Shape shape = with_size(a.shape(), a.dim() - 1, b.size(-1));
  check.size(shape);
  if (a.numel() == 0 || b.numel() == 0) {
    return addend.defined() ? copy_of(addend) : filled(shape, out_dtype, a.device(), 0);
  }
  const MatrixOperand left(a);
  const MatrixOperand right(b);
  Tensor out = addend.defined() && is_reusable(addend) ? addend : allocate(shape, out_dtype, a.device());
  launch(a.device(), MatmulParams{.dtype = a.dtype(),
                                  .out_dtype = out_dtype,
                                  .a = left.view(),
                                  .b = right.view(),
                                  .addend = data_or_null(addend),
                                  .out = out.raw_data(),
                                  .batch = a.dim() == 3 ? a.size(0) : 1,
                                  .m = a.size(-2),
                                  .n = b.size(-1),
                                  .k = a.size(-1)});
  return out;
}

Tensors gemm_backward(const BackwardContext& context) {
  const Tensor& dy = context.grad();
  const auto gradient = [&](size_t input, const Tensor& left, const Tensor& right) {
    const DType dtype = accumulation_dtype(context, input);
    return gemm(left, right, dtype, take_accumulated_grad(context, input, dtype));
  };
  Tensors grads(3);
  if (context.needs(0)) grads[0] = gradient(0, dy, context.saved(1).transpose(-1, -2));
  if (context.needs(1)) grads[1] = gradient(1, context.saved(0).transpose(-1, -2), dy);
  if (context.needs(2)) grads[2] = dy.to(context.grad_dtype(2));
  return grads;
}

// With 16-bit inputs, an f32 addend is added before the result is rounded.
Tensor tracked_gemm(const Tensor& a, const Tensor& b, const Tensor& addend = {}) {
  const Tensor out = gemm(a, b, addend.defined() ? addend.dtype() : a.dtype(), dense(addend));
  return record(addend.defined() ? kAddmm.op() : check.op(), {.inputs = {a, b, addend},
                                                              .outputs = {out.to(a.dtype())},
                                                              .saved = {keep_for(b, a), keep_for(a, b)},
                                                              .backward = gemm_backward})[0];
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
  return tracked_gemm(folded_left, folded_right).reshape(unfolded).permute(inverse).contiguous();
}

Tensor matmul_matrices(const Tensor& a, const Tensor& b) {
  if (a.dim() == 2 && b.dim() == 2) return tracked_gemm(a, b);
  const Shape batch = check.broadcast(batch_axes(a), batch_axes(b));
  const Shape shape = with_matrix(batch, a.size(-2), b.size(-1));
  check.size(shape);
  const int64_t count = element_count(batch);
  // One tall GEMM, whose gradient for b needs no sum over the batch.
  if (b.dim() == 2) return tracked_gemm(a.reshape({count * a.size(-2), a.size(-1)}), b).reshape(shape);
  // Folding may copy the operands and the result, which pays once their repeats would be larger.
  const double repeated = static_cast<double>(count) * a.size(-1) * (a.size(-2) + b.size(-1));
  if (repeated > 2.0 * (a.numel() + b.numel() + element_count(shape))) return matmul_folded(a, b, batch);
  const auto stacked = [&](const Tensor& x) {
    return x.expand(with_matrix(batch, x.size(-2), x.size(-1))).reshape({count, x.size(-2), x.size(-1)});
  };
  const Tensor left = stacked(a);
  return tracked_gemm(left, stacked(b)).reshape(shape);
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
  const int64_t rows = element_count(without_axis(shape, a.dim() - 1));
  const Tensor whole = addend.shape() == shape ? addend : addend.expand(shape);
  return tracked_gemm(a.reshape({rows, a.size(-1)}), b, whole.reshape({rows, b.size(1)})).reshape(shape);
}

}  // namespace backreel
