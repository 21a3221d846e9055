#include "apply.h"

#include <algorithm>

namespace backreel::detail {
namespace {

// `back` counts axes from the last, which is how broadcasting pairs them.
int64_t broadcast_stride(const Tensor& tensor, size_t back) {
  const Shape& shape = tensor.shape();
  if (back >= shape.size()) return 0;
  const size_t axis = shape.size() - 1 - back;
  return shape[axis] == 1 ? 0 : tensor.strides()[axis];
}

}  // namespace

Operands line_up(std::span<const Tensor* const> tensors) {
  const Shape& shape = tensors[0]->shape();
  Operands operands{.elements = tensors[0]->numel()};
  operands.sizes[0] = 1;
  for (size_t i = 0; i < tensors.size(); ++i) operands.data[i] = tensors[i]->raw_data();

  for (size_t back = 0; back < shape.size(); ++back) {
    const int64_t size = shape[shape.size() - 1 - back];
    if (size == 1) continue;
    const size_t next = operands.rank;
    bool continues_previous = next > 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      Operands::Axes& strides = operands.strides[i];
      strides[next] = broadcast_stride(*tensors[i], back);
      continues_previous =
          continues_previous && strides[next] == strides[next - 1] * operands.sizes[next - 1];
    }
    if (continues_previous) {
      operands.sizes[next - 1] *= size;
    } else {
      operands.sizes[operands.rank++] = size;
    }
  }
  operands.rank = std::max<size_t>(operands.rank, 1);
  return operands;
}

}  // namespace backreel::detail
