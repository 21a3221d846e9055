#pragma once

#include "checks.h"
#include "copy.h"

namespace backreel::detail {

// A number as a tensor that broadcasts with `other`.
inline Tensor scalar_beside(const Checks& check, const Tensor& other, double value) {
  check.defined("the tensor beside the scalar", other);
  check.holds(other.dtype(), value);
  return filled({}, other.dtype(), other.device(), value);
}

}  // namespace backreel::detail
