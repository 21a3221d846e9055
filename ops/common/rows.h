#pragma once

#include <backreel/autograd.h>

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/row_params.h"

// The ops' side of RowParams.
namespace backreel::detail {

// As RowParams needs it.
inline bool is_aligned(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.raw_data()) % kMatrixAlignment == 0;
}

// Copying the rare tensor that is not lets a kernel's choice, and so the order of its sums, follow from the
// shape alone.
inline Tensor aligned(const Tensor& tensor) {
  return !tensor.defined() || is_aligned(tensor) ? tensor : copy_of(tensor);
}

template <class Family>
void for_each_row(Device device, int64_t rows, int64_t width, const Family& family) {
  if (rows > 0 && width > 0) launch(device, RowParams<Family>{family, rows, width});
}

// Over the last axis of a tensor.
template <class Family>
void for_each_row(const Tensor& tensor, const Family& family) {
  if (tensor.numel() > 0) {
    for_each_row(tensor.device(), tensor.numel() / tensor.size(-1), tensor.size(-1), family);
  }
}

// Room for the gradient of an input [width] that every row uses. Undefined if it is not needed.
inline Tensor gradient_by_column(const BackwardContext& context, size_t input, const Tensor& rows) {
  if (!context.needs(input)) return {};
  Tensor sums = allocate({rows.size(-1)}, context.grad_dtype(input), rows.device());
  if (rows.numel() == 0) fill(sums, 0);
  return sums;
}

inline ColumnSums column_sums_in(const Tensor& sums) {
  return sums.defined() ? ColumnSums{sums.dtype(), sums.raw_data()} : ColumnSums{};
}

}  // namespace backreel::detail
