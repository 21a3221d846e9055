#pragma once

#include <backreel/autograd.h>

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/row_params.h"

// How ops launch RowParams.
namespace backreel::detail {

inline bool is_aligned(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.raw_data()) % kMatrixAlignment == 0;
}

// Copies a misaligned tensor, so that the kernel and the order of its sums depend on the shape alone.
inline Tensor aligned(const Tensor& tensor) {
  return !tensor.defined() || is_aligned(tensor) ? tensor : copy_of(tensor);
}

template <class Functor>
void for_each_row(Device device, int64_t rows, int64_t width, const Functor& functor) {
  if (rows > 0 && width > 0) launch(device, RowParams<Functor>{functor, rows, width});
}

// Over the last axis of a tensor.
template <class Functor>
void for_each_row(const Tensor& tensor, const Functor& functor) {
  if (tensor.numel() > 0) {
    for_each_row(tensor.device(), tensor.numel() / tensor.size(-1), tensor.size(-1), functor);
  }
}

// Allocates the gradient of an input [width] that every row uses. Undefined if it is not needed.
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
