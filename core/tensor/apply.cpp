#include "core/tensor/apply.h"

#include "core/tensor/tensor_impl.h"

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

Operands coalesce_operands(std::span<const Tensor* const> tensors) {
  const TensorImpl& out = TensorImpl::of(*tensors[0]);
  Operands operands;
  operands.elements = out.elements;
  bool all_dense = true;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorImpl& impl = TensorImpl::of(*tensors[i]);
    operands.data[i] = TensorImpl::data_of(*tensors[i]);
    all_dense = all_dense && impl.contiguous && impl.elements == out.elements;
  }
  if (all_dense) {
    operands.rank = 1;
    operands.sizes[0] = out.elements;
    for (size_t i = 0; i < tensors.size(); ++i) operands.strides[i][0] = 1;
    return operands;
  }

  const Shape& shape = out.shape;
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
  return operands;
}

}  // namespace backreel::detail
