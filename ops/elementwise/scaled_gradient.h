#pragma once

#include "apply.h"
#include "binary_kernel.h"
#include "tensor_impl.h"

namespace backreel::detail {

// Zero wherever the gradient is. `other` broadcasts to it. Not recorded.
inline Tensor scaled_gradient(const Tensor& grad, ScaleGradient::By by, const Tensor& other) {
  Tensor out = allocate_like(grad, grad.shape());
  map_into(out, ScaleGradient{by, grad.dtype()}, grad, other);
  return out;
}

}  // namespace backreel::detail
