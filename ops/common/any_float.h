#pragma once

#include "core/kernels/convert.h"

namespace backreel::detail {

// For the few stores at the end of a sum, which are not worth a kernel for each dtype.
template <class Value>
BACKREEL_HOST_DEVICE void store_float(DType dtype, void* out, int64_t index, Value value) {
  if (dtype == f16) static_cast<Half*>(out)[index] = convert<Half>(value);
  if (dtype == bf16) static_cast<BFloat16*>(out)[index] = convert<BFloat16>(value);
  if (dtype == f32) static_cast<float*>(out)[index] = convert<float>(value);
  if (dtype == f64) static_cast<double*>(out)[index] = convert<double>(value);
}

}  // namespace backreel::detail
