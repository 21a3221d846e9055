#include <backreel/autograd.h>
#include <backreel/matmul.h>

#include "backends.h"
#include "checks.h"
#include "grad_mode.h"
#include "layout.h"
#include "matmul_kernel.h"
#include "matrix_operand.h"
#include "span.h"
#include "sum_so_far.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("matmul");
constexpr Checks kAddmm("addmm");

// Both 2-D, or both 3-D with one batch size. An addend is dense, and like the result. It is overwritten if
// nobody else holds it.
Tensor multiply(const Tensor& a, const Tensor& b, DType out_dtype, const Tensor& addend) {
  const Shape shape = with_size(a.shape(), a.dim() - 1, b.size(-1));
  check.size(shape);
  if (a.numel() == 0 || b.numel() == 0) {
    return addend.defined() ? copy_of(addend) : filled(shape, out_dtype, a.device(), 0);
  }
  const MatrixOperand left(a);
  const MatrixOperand right(b);
  Tensor out = addend.defined() && is_spare(addend) ? addend : allocate(shape, out_dtype, a.device());
  launch(a.device(), MatmulKernel{.dtype = a.dtype(),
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

Tensors product_gradients(const BackwardContext& context) {
  const Tensor& dy = context.grad();
  const auto gradient = [&](size_t input, const Tensor& left, const Tensor& right) {
    return multiply(left, right, context.grad_dtype(input), take_sum_so_far(context, input));
  };
  Tensors grads{{}, {}, dy};
  if (context.needs(0)) grads[0] = gradient(0, dy, context.saved(1).transpose(-1, -2));
  if (context.needs(1)) grads[1] = gradient(1, context.saved(0).transpose(-1, -2), dy);
  return grads;
}

Tensor tracked_multiply(const Tensor& a, const Tensor& b, const Tensor& addend = {}) {
  return record(addend.defined() ? kAddmm.op() : check.op(),
                {.inputs = {a, b, addend},
                 .outputs = {multiply(a, b, a.dtype(), dense(addend))},
                 .saved = {keep_for(b, a), keep_for(a, b)},
                 .backward = product_gradients})[0];
}

Shape batch_axes(const Tensor& matrices) {
  return without_axis(without_axis(matrices.shape(), matrices.dim() - 1), matrices.dim() - 2);
}

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

Tensor multiply_matrices(const Tensor& a, const Tensor& b) {
  if (a.dim() == 2 && b.dim() == 2) return tracked_multiply(a, b);
  const Shape batch = check.broadcast(batch_axes(a), batch_axes(b));
  const Shape shape = with_matrix(batch, a.size(-2), b.size(-1));
  const int64_t count = element_count(batch);
  // One tall product, whose gradient for b needs no sum over the batch.
  if (b.dim() == 2) return tracked_multiply(a.reshape({count * a.size(-2), a.size(-1)}), b).reshape(shape);
  const auto stacked = [&](const Tensor& x) {
    return x.expand(with_matrix(batch, x.size(-2), x.size(-1))).reshape({count, x.size(-2), x.size(-1)});
  };
  const Tensor left = stacked(a);
  return tracked_multiply(left, stacked(b)).reshape(shape);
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
  Tensor out = multiply_matrices(left, right);
  if (a.dim() == 1) out = out.squeeze(-2);
  return b.dim() == 1 ? out.squeeze(-1) : out;
}

Tensor addmm(const Tensor& addend, const Tensor& a, const Tensor& b) {
  const Span span(kAddmm.op());
  kAddmm.floating("a", a);
  kAddmm.alike("a", a, "b", b);
  kAddmm.alike("a", a, "the addend", addend);
  kAddmm.that(a.dim() >= 2 && b.dim() == 2 && a.size(-1) == b.size(0),
              "a must be [..., m, k] and b [k, n], but they are ", about(a), " and ", about(b));
  const Shape shape = with_size(a.shape(), a.dim() - 1, b.size(1));
  kAddmm.size(shape);
  kAddmm.that(broadcast_strides(addend.shape(), addend.strides(), shape).has_value(),
              "the addend must broadcast to the product, which is ", shape, ", but is ", about(addend));
  const int64_t rows = element_count(without_axis(shape, a.dim() - 1));
  const Tensor whole = addend.shape() == shape ? addend : addend.expand(shape);
  return tracked_multiply(a.reshape({rows, a.size(-1)}), b, whole.reshape({rows, b.size(1)})).reshape(shape);
}

}  // namespace backreel
