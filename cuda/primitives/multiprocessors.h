#pragma once

#include "cuda/runtime/gpu.h"
#include "ops/common/kernel_override.h"

namespace backreel::detail::gpu {

// The SMs to plan a launch for: the GPU's own, unless a test has set another number.
inline int planned_multiprocessors(Gpu device) {
  return kernel_override.multiprocessors.value_or(traits_of(device).multiprocessors);
}

}  // namespace backreel::detail::gpu
