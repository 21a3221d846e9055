#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// The running sum along `dim`. Floats are summed in f64, and then cast. Integers and booleans sum to i64.
Tensor cumsum(const Tensor& x, int dim);

}  // namespace backreel
