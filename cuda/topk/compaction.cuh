#pragma once

#include <cstdint>

// A thread names its scores by the bits of a word.
namespace backreel::detail::gpu::selection {

__device__ inline bool has_bit(uint32_t mask, int bit) { return (mask >> bit & 1) != 0; }

// For any bit, even one outside the word.
__device__ inline uint32_t bits_below(int bit) { return __funnelshift_lc(~0U, 0, max(bit, 0)); }

}  // namespace backreel::detail::gpu::selection
