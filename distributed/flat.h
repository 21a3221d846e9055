#pragma once

#include <algorithm>

#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

// An untracked view of a dense tensor, with one axis.
inline Tensor flat(const Tensor& dense) { return view_of(dense, {dense.numel()}, {1}); }

// Views that cover a flat tensor, each of at most `max_bytes`. An empty tensor has none.
inline Tensors chunks_of(const Tensor& flat, size_t max_bytes) {
  const int64_t max_elements = std::max<int64_t>(max_bytes / element_size(flat.dtype()), 1);
  Tensors chunks;
  for (int64_t start = 0; start < flat.numel(); start += max_elements) {
    chunks.push_back(narrow(flat, 0, start, std::min(max_elements, flat.numel() - start)));
  }
  return chunks;
}

}  // namespace backreel::detail
