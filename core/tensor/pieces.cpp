#include "core/tensor/pieces.h"

#include <algorithm>

#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

void for_each_piece(const Tensors& tensors, int64_t max_elements,
                    const std::function<void(const Tensors& pieces)>& visit) {
  if (tensors[0].numel() <= max_elements) return visit(tensors);
  int axis = 0;
  while (tensors[0].shape()[axis] == 1) ++axis;
  const auto [outer, length, inner] = split_at(tensors[0].shape(), axis);
  const int64_t step = std::max<int64_t>(max_elements / inner, 1);
  for (int64_t start = 0; start < length; start += step) {
    Tensors pieces;
    for (const Tensor& whole : tensors) {
      pieces.push_back(narrow(whole, axis, start, std::min(step, length - start)));
    }
    for_each_piece(pieces, max_elements, visit);
  }
}

}  // namespace backreel::detail
