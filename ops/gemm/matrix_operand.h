#pragma once

#include <backreel/tensor.h>

#include <algorithm>

#include "core/tensor/copy.h"
#include "ops/gemm/matrix.h"

namespace backreel::detail {

// A 2-D or 3-D tensor as a GEMM kernel reads it. It is copied only if its strides do not fit.
class MatrixOperand {
 public:
  enum class Order { either, row_major };

  explicit MatrixOperand(const Tensor& tensor, Order order = Order::either)
      : column_major_(order == Order::either && !has_lines(tensor, -1, -2) && has_lines(tensor, -2, -1)),
        tensor_(column_major_ || has_lines(tensor, -1, -2) ? tensor : copy_of(tensor)) {}

  const Tensor& tensor() const { return tensor_; }
  bool is_column_major() const { return column_major_; }

  Matrices view() const {
    const int along = column_major_ ? -2 : -1;
    const int across = column_major_ ? -1 : -2;
    return {.data = tensor_.raw_data(),
            .batch_stride = tensor_.dim() == 3 && tensor_.size(0) > 1 ? tensor_.strides()[0] : 0,
            .leading_stride = tensor_.size(across) > 1 ? stride(tensor_, across)
                                                       : std::max<int64_t>(tensor_.size(along), 1),
            .column_major = column_major_};
  }

  Matrices transposed_view() const {
    Matrices matrices = view();
    matrices.column_major = !matrices.column_major;
    return matrices;
  }

 private:
  static int64_t stride(const Tensor& tensor, int dim) { return tensor.strides()[tensor.dim() + dim]; }

  // Whether it is contiguous along one axis, in lines that do not overlap across the other.
  static bool has_lines(const Tensor& tensor, int along, int across) {
    return (tensor.size(along) <= 1 || stride(tensor, along) == 1) &&
           (tensor.size(across) <= 1 || stride(tensor, across) >= tensor.size(along));
  }

  bool column_major_;
  Tensor tensor_;
};

}  // namespace backreel::detail
