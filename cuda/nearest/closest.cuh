#pragma once

#include "cuda/primitives/warp.cuh"
#include "ops/nearest/nearest_params.h"

namespace backreel::detail::gpu::search {

// The best among each `lanes` adjacent lanes.
__device__ inline Closest closest_among(Closest closest, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    closest.offer(__shfl_xor_sync(kFullMask, closest.distance, distance),
                  __shfl_xor_sync(kFullMask, closest.row, distance));
  }
  return closest;
}

}  // namespace backreel::detail::gpu::search
