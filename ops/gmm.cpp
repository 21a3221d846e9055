#include <backreel/autograd.h>
#include <backreel/gmm.h>

#include "backends.h"
#include "gmm_kernel.h"
#include "grad_mode.h"
#include "index_argument.h"
#include "matrix_operand.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;
using Order = MatrixOperand::Order;

constexpr Checks check("gmm");

// The products over one cutting of the rows.
class GroupedProducts {
 public:
  GroupedProducts(const Tensor& batch_sizes, int64_t rows, Device device)
      : sizes_(check, "batch_sizes", batch_sizes, device),
        groups_{.sizes = sizes_.host_view(),
                .count = batch_sizes.numel(),
                .rows = rows,
                .negative_size = sizes_.sink("batch_sizes must not be negative, but batch_sizes[{}] is {}"),
                .wrong_total = sizes_.sink("batch_sizes must add up to the {} rows of a, but add up to {}")} {
    if (sizes_.is_on_host()) {
      int64_t total = 0;
      for (int64_t group = 0; group < groups_.count; ++group) total = Groups::add(total, groups_.size(group));
      groups_.check_total(total);
    }
    groups_.sizes = sizes_.view();
  }

  // Each group's rows times its own matrix.
  Tensor times(const Tensor& rows, const Tensor& matrices, bool transpose_matrices) const {
    const int64_t n = matrices.size(transpose_matrices ? 1 : 2);
    const MatrixOperand left(rows, Order::row_major);
    const MatrixOperand right(matrices);
    check.size({groups_.rows, n});
    Tensor out = allocate_like(rows, {groups_.rows, n});
    launch(out.device(), GmmKernel{.split = GmmKernel::Split::rows,
                                   .dtype = rows.dtype(),
                                   .out_dtype = rows.dtype(),
                                   .groups = groups_,
                                   .a = left.view(),
                                   .b = transpose_matrices ? right.transposed_view() : right.view(),
                                   .out = out.raw_data(),
                                   .m = 0,
                                   .n = n,
                                   .k = rows.size(1)});
    return out;
  }

  // For each group, the transpose of its rows of `a` times its rows of `b`.
  Tensor outer_sums(const Tensor& a, const Tensor& b, DType out_dtype) const {
    const MatrixOperand left(a, Order::row_major);
    const MatrixOperand right(b, Order::row_major);
    Tensor out = allocate({groups_.count, a.size(1), b.size(1)}, out_dtype, a.device());
    launch(out.device(), GmmKernel{.split = GmmKernel::Split::depth,
                                   .dtype = a.dtype(),
                                   .out_dtype = out_dtype,
                                   .groups = groups_,
                                   .a = left.transposed_view(),
                                   .b = right.view(),
                                   .out = out.raw_data(),
                                   .m = a.size(1),
                                   .n = b.size(1),
                                   .k = 0});
    return out;
  }

 private:
  IndexArgument sizes_;
  Groups groups_;
};

Tensors gmm_backward(const BackwardContext& context, bool trans_b) {
  const Tensor dy = dense(context.grad());
  const Tensor& a = context.saved(0);
  const GroupedProducts products(context.saved(2), dy.size(0), dy.device());
  Tensors grads(2);
  if (context.needs(0)) grads[0] = products.times(dy, context.saved(1), !trans_b);
  if (context.needs(1)) {
    grads[1] = products.outer_sums(trans_b ? dy : a, trans_b ? a : dy, context.grad_dtype(1));
  }
  return grads;
}

}  // namespace

Tensor gmm(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, const GmmOptions& options) {
  const bool trans_b = options.trans_b;
  check.floating("a", a);
  check.alike("a", a, "b", b);
  check.rank("a", a, 2, "[M, K]");
  check.rank("b", b, 3, trans_b ? "[G, N, K]" : "[G, K, N]");
  check.rank("batch_sizes", batch_sizes, 1, "[G]");
  check.that(b.size(0) == batch_sizes.numel(), "b has ", b.size(0), " groups but batch_sizes has ",
             batch_sizes.numel(), " entries (b: ", about(b), ")");
  check.that(a.size(1) == b.size(trans_b ? 2 : 1), "a must be [M, K] and b ",
             trans_b ? "[G, N, K]" : "[G, K, N]", " with one K, but they are ", about(a), " and ", about(b));

  const Tensor out = GroupedProducts(batch_sizes, a.size(0), a.device()).times(a, b, trans_b);
  const auto backward = [trans_b](const BackwardContext& context) { return gmm_backward(context, trans_b); };
  return record(check.op(), {.inputs = {a, b},
                             .outputs = {out},
                             .saved = {keep_for(b, a), keep_for(a, b), batch_sizes},
                             .backward = backward})[0];
}

}  // namespace backreel
