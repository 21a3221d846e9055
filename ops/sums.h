#pragma once

#include <backreel/tensor.h>

namespace backreel::detail {

// The gradient of broadcasting: sums `grad` down to a shape that broadcasts to it. Not recorded.
// A sum is given in `dtype`, so that a gradient collected in f32 is not rounded to 16 bits on its way.
Tensor sum_to(const Tensor& grad, const Shape& shape, DType dtype);

// The dtype that sums and optimizer state of this float dtype are kept in.
constexpr DType wide_dtype(DType dtype) { return dtype == f64 ? f64 : f32; }

}  // namespace backreel::detail
