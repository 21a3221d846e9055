#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail::gpu {

// How [outer, length, inner] maps to threads. It depends on the shape alone, so every GPU sums in one order.
struct ReducePlan {
  static constexpr int kThreads = 256;

  int64_t outputs, length, inner;
  int lanes;       // Threads of a block that share an output; a power of two.
  int64_t splits;  // Blocks that share an output. Above 1, a second pass merges their results.

  BACKREEL_HOST_DEVICE int outputs_per_block() const { return kThreads / lanes; }
  int64_t blocks() const { return divide_up(outputs, outputs_per_block()) * splits; }

  static ReducePlan of(int64_t outer, int64_t length, int64_t inner) {
    constexpr int64_t kMinPerThread = 8;
    constexpr int64_t kEnoughBlocks = 2048;
    const auto power_of_two = [](int64_t count, int64_t limit) {
      return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min(count, limit))));
    };
    // Adjacent outputs are adjacent in memory, so a block takes up to 32 of them to coalesce its loads. A
    // small sum is latency-bound instead, and gains from more lanes.
    constexpr int64_t kSmall = 1 << 20;
    const int adjacent = power_of_two(inner, outer * length * inner <= kSmall ? 8 : 32);
    const int lanes = power_of_two(length / kMinPerThread, kThreads / adjacent);
    ReducePlan plan{.outputs = outer * inner, .length = length, .inner = inner, .lanes = lanes, .splits = 1};
    const int64_t max_splits = length / (4 * kMinPerThread * lanes);
    plan.splits = std::max<int64_t>(std::min(kEnoughBlocks / plan.blocks(), max_splits), 1);
    return plan;
  }
};

}  // namespace backreel::detail::gpu
