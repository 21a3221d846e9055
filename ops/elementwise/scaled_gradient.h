#pragma once

#include "core/tensor/apply.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/binary_params.h"

namespace backreel::detail {

// Zero wherever the gradient is. `other` broadcasts to it. Not recorded.
inline Tensor scaled_gradient(const Tensor& grad, ScaleGradient::By by, const Tensor& other) {
  Tensor out = allocate_like(grad, grad.shape());
  map_into(out, ScaleGradient{by, grad.dtype()}, grad, other);
  return out;
}

}  // namespace backreel::detail
