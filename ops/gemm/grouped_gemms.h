#pragma once

#include <algorithm>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/tensor_impl.h"
#include "ops/gemm/gmm_params.h"
#include "ops/gemm/matrix_operand.h"

// The grouped GEMMs that ops are built from. Nothing here is recorded, and no argument is checked.
namespace backreel::detail {

// A GEMM that lacks only its output, with the tensors that it points into.
struct PreparedGemm {
  MatrixOperand left, right;
  Shape out_shape;
  GmmParams params;

  Tensor allocate_out(Device device) {
    const Tensor out = allocate(out_shape, params.out_dtype, device);
    params.out = out.raw_data();
    return out;
  }

  Tensor run(Device device) {
    const Tensor out = allocate_out(device);
    launch(device, params);
    return out;
  }

  GmmTraits traits_on(Device device) const {
    return visit_backend(device, [this](auto backend) { return params.traits(backend); });
  }
};

// The grouped GEMMs over one division of the rows.
class GroupedGemms {
 public:
  // The profiler counts the matrices of at most `max_nonempty_groups` as read.
  GroupedGemms(const Groups& groups, int64_t max_nonempty_groups, bool allow_tf32)
      : groups_(groups), max_nonempty_groups_(max_nonempty_groups), allow_tf32_(allow_tf32) {}

  const Groups& groups() const { return groups_; }

  // Each group's rows times its own matrix.
  PreparedGemm m_grouped(const Tensor& rows, const Tensor& matrices, bool transpose_matrices) const {
    const int64_t n = matrices.size(transpose_matrices ? 1 : 2);
    const MatrixOperand left(rows, Order::row_major);
    const MatrixOperand right(matrices);
    touches_only(matrices, max_nonempty_groups_ * n * rows.size(1));
    return {left, right, Shape{groups_.rows, n},
            GmmParams{.grouping = Grouping::m,
                      .dtype = rows.dtype(),
                      .out_dtype = rows.dtype(),
                      .allow_tf32 = allow_tf32_,
                      .groups = groups_,
                      .a = left.view(),
                      .b = transpose_matrices ? right.transposed_view() : right.view(),
                      .out = nullptr,
                      .m = 0,
                      .n = n,
                      .k = rows.size(1)}};
  }

  // For each group, the transpose of its rows of `a` times its rows of `b`.
  PreparedGemm k_grouped(const Tensor& a, const Tensor& b, DType out_dtype) const {
    const MatrixOperand left(a, Order::row_major);
    const MatrixOperand right(b, Order::row_major);
    return {left, right, Shape{groups_.count, a.size(1), b.size(1)},
            GmmParams{.grouping = Grouping::k,
                      .dtype = a.dtype(),
                      .out_dtype = out_dtype,
                      .allow_tf32 = allow_tf32_,
                      .groups = groups_,
                      .a = left.transposed_view(),
                      .b = right.view(),
                      .out = nullptr,
                      .m = a.size(1),
                      .n = b.size(1),
                      .k = 0}};
  }

 private:
  using Order = MatrixOperand::Order;

  Groups groups_;
  int64_t max_nonempty_groups_;
  bool allow_tf32_;
};

}  // namespace backreel::detail
