#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/primitives/alignment.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail::gpu {

// How a block holds one row of logits. The threads depend on the width alone, and so does the order of sums.
struct HeadRowsPlan {
  static constexpr int kMaxThreads = 1024;
  // For two reductions, each with a float for every warp.
  static constexpr int kReductionBytes = 256;

  int threads;
  int kept_packs;  // The row's first, which stay in shared memory between the two passes.

  size_t shared_bytes() const { return kReductionBytes + (static_cast<size_t>(kept_packs) * kPackBytes); }

  static HeadRowsPlan of(int64_t packs, const GpuTraits& gpu) {
    // With this many each, kMaxThreads threads fill Hopper's shared memory, in one block or in several.
    constexpr int64_t kPacksPerThread = 14;
    const auto threads =
        std::bit_ceil<uint64_t>(std::clamp<int64_t>(divide_up(packs, kPacksPerThread), 32, kMaxThreads));
    const int64_t room = (gpu.shared_bytes_per_block - kReductionBytes) / kPackBytes;
    // Whole warps' worth, so that no warp reads from both memories.
    return {static_cast<int>(threads), static_cast<int>(std::min(packs, room / 32 * 32))};
  }
};

}  // namespace backreel::detail::gpu
