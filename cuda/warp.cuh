#pragma once

#include <cstdint>

namespace backreel::detail::gpu {

constexpr int kWarpThreads = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpThreads); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / kWarpThreads); }

// Combines this lane's value with those of all lower lanes.
template <class T, class Combine>
__device__ T inclusive_scan(T value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const T lower = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value = combine(lower, value);
  }
  return value;
}

template <class T>
__device__ T inclusive_sum(T value) {
  return inclusive_scan(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(kWholeWarp, value, lane);
}

}  // namespace backreel::detail::gpu
