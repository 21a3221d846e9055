#pragma once

#include <algorithm>

#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

// An untracked view of a dense tensor, with one axis.
inline Tensor flat(const Tensor& dense) { return view_of(dense, {dense.numel()}, {1}); }

// Views that cover a flat tensor, each of at most `most_bytes`. An empty tensor has none.
inline Tensors cut(const Tensor& flat, size_t most_bytes) {
  const int64_t most = std::max<int64_t>(most_bytes / element_size(flat.dtype()), 1);
  Tensors pieces;
  for (int64_t start = 0; start < flat.numel(); start += most) {
    pieces.push_back(narrow(flat, 0, start, std::min(most, flat.numel() - start)));
  }
  return pieces;
}

}  // namespace backreel::detail
