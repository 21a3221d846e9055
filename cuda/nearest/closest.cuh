#pragma once

#include "nearest_kernel.h"
#include "warp.cuh"

namespace backreel::detail::gpu {

// A term of the distance that defines the answer. The intrinsic is never fused with the addition that
// follows, whatever the compiler's flags.
__device__ inline double squared_difference(double a, double b) {
  const double difference = __dsub_rn(a, b);
  return __dmul_rn(difference, difference);
}

// The best among each `lanes` adjacent lanes.
__device__ inline Closest closest_among(Closest closest, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    closest.offer(__shfl_xor_sync(kWholeWarp, closest.distance, distance),
                  __shfl_xor_sync(kWholeWarp, closest.row, distance));
  }
  return closest;
}

}  // namespace backreel::detail::gpu
