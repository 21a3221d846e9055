#pragma once

#include "core/tensor/copy.h"

namespace backreel::detail {

// Whether the rows of the last axis can be loaded as 16-byte vectors. Rows of any other size need only be
// contiguous.
inline bool has_aligned_rows(const Tensor& x) {
  constexpr int64_t kBytes = 16;
  const int last = x.dim() - 1;
  const auto size = static_cast<int64_t>(element_size(x.dtype()));
  auto offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(x.raw_data()) % kBytes);
  for (int axis = 0; axis < last; ++axis) offsets |= x.size(axis) > 1 ? x.strides()[axis] * size : 0;
  const bool is_contiguous = x.size(last) <= 1 || x.strides()[last] == 1;
  return is_contiguous && (offsets % kBytes == 0 || x.size(last) * size % kBytes != 0);
}

// Copies any other tensor, so that the kernel and the order of its sums depend on the shape alone.
inline Tensor with_aligned_rows(const Tensor& x) { return has_aligned_rows(x) ? x : copy_of(x); }

}  // namespace backreel::detail
