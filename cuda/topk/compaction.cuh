#pragma once

#include <cstdint>

// For stream compaction: a thread marks its scores in a bit mask, and a scan of the counts gives their slots.
namespace backreel::detail::gpu::topk {

struct PrefixSum {
  uint32_t exclusive, total;
};

__device__ inline bool has_bit(uint32_t mask, int bit) { return (mask >> bit & 1) != 0; }

// `bit` may be negative, or 32 or more.
__device__ inline uint32_t bits_below(int bit) { return __funnelshift_lc(~0U, 0, max(bit, 0)); }

}  // namespace backreel::detail::gpu::topk
