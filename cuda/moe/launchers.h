#pragma once

#include "ops/moe/fused_params.h"

namespace backreel::detail::gpu {

// Each type is instantiated in a file of its own, and they compile in parallel.
template <class T>
struct HopperMoe {
  static void launch(Gpu device, const FusedActivateParams& params);
  static void launch(Gpu device, const FusedActivateBackwardParams& params);
  static void launch(Gpu device, const FusedWgradsParams& params);
};

}  // namespace backreel::detail::gpu
