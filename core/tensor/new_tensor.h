#pragma once

#include <backreel/creation.h>

#include "core/tensor/checks.h"

namespace backreel::detail {

// The uninitialised tensor that a creation function goes on to fill.
Tensor new_tensor(const Checks& check, const Shape& shape, const Options& options, DType default_dtype = f32);

// Checks that the tensor's dtype can take every integer from `min` to `max`.
void check_integer_range(const Checks& check, const Tensor& tensor, int64_t min, int64_t max);

}  // namespace backreel::detail
