#pragma once

#include <algorithm>

#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel::detail {

// A number as a tensor that broadcasts with `other`.
inline Tensor scalar_like(const Checks& check, const Tensor& other, double value) {
  check.defined("the tensor beside the scalar", other);
  check.holds(other.dtype(), value);
  return filled({}, other.dtype(), other.device(), value);
}

// One of two scalars of different float dtypes, converted to a dtype that holds both.
inline Tensor promoted(const Tensor& scalar, const Tensor& other) {
  return scalar.to(std::max(wide_dtype(scalar.dtype()), wide_dtype(other.dtype())));
}

}  // namespace backreel::detail
