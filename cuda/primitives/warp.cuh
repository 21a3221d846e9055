#pragma once

#include <cstdint>

namespace backreel::detail::gpu {

using ::max;  // CUDA's, which backreel::max would hide in a file that has the public headers too.

constexpr int kWarpThreads = 32;
constexpr unsigned kFullMask = 0xffffffff;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpThreads); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / kWarpThreads); }

__device__ inline bool has_bit(uint32_t mask, int bit) { return (mask >> bit & 1) != 0; }

// `bit` may be negative, or 32 or more.
__device__ inline uint32_t bits_below(int bit) { return __funnelshift_lc(~0U, 0, max(bit, 0)); }

struct PrefixSum {
  uint32_t exclusive, total;
};

// Scans within each subwarp of `Width` lanes, over all of them or every `Step`-th.
template <int Width = kWarpThreads, int Step = 1, class T, class Combine>
__device__ T inclusive_scan(T value, const Combine& combine) {
#pragma unroll
  for (int distance = Step; distance < Width; distance *= 2) {
    const T lower = __shfl_up_sync(kFullMask, value, distance, Width);
    if (lane_index() % Width >= distance) value = combine(lower, value);
  }
  return value;
}

template <int Width = kWarpThreads, int Step = 1, class T>
__device__ T inclusive_sum(T value) {
  return inclusive_scan<Width, Step>(value, [](T a, T b) { return a + b; });
}

// A butterfly reduction over a subwarp of `Width` lanes, or every `Step`-th. Each of them gets the result.
template <int Width, int Step = 1, class T, class Combine>
__device__ T warp_reduce(T value, const Combine& combine) {
#pragma unroll
  for (int distance = Width / 2; distance >= Step; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

template <int Width = kWarpThreads, int Step = 1>
__device__ uint32_t warp_sum(uint32_t value) {
  if constexpr (Width == kWarpThreads && Step == 1) {
    return __reduce_add_sync(kFullMask, value);
  } else {
    return warp_reduce<Width, Step>(value, [](uint32_t a, uint32_t b) { return a + b; });
  }
}

template <int Width = kWarpThreads>
__device__ uint32_t warp_max(uint32_t value) {
  if constexpr (Width == kWarpThreads) {
    return __reduce_max_sync(kFullMask, value);
  } else {
    return warp_reduce<Width>(value, [](uint32_t a, uint32_t b) { return max(a, b); });
  }
}

template <class T>
__device__ T warp_shuffle(T value, int lane) {
  return __shfl_sync(kFullMask, value, lane);
}

// The shuffle tells the compiler that all lanes have the same value.
__device__ inline int uniform_warp_index() { return warp_shuffle(warp_index(), 0); }

}  // namespace backreel::detail::gpu
