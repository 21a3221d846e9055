#pragma once

#include <backreel/tensor.h>

namespace backreel::detail {

// The gradient of broadcasting: sums `grad` down to a shape that broadcasts to it. Not recorded.
// A sum is given in `dtype`, so that a gradient accumulated in f32 is not rounded to 16 bits on its way.
Tensor sum_to(const Tensor& grad, const Shape& shape, DType dtype);

}  // namespace backreel::detail
