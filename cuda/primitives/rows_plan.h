#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/primitives/alignment.h"
#include "cuda/runtime/grid.h"

namespace backreel::detail::gpu::rows {

constexpr int kHeldPacks = 4;
constexpr int kLargestTeam = 1024;

// How rows are dealt to threads. It follows from the shape and dtype alone, and so does the order of the
// sums.
struct Plan {
  enum class Access {
    held_pack,       // A thread keeps one pack of each row in registers. Few rows finish soonest so.
    held_packs,      // It keeps kHeldPacks, which puts enough loads in flight for many rows.
    streamed_packs,  // Each pass over a row reads it again, mostly from a cache.
    streamed_elements,
  };

  Access access;
  int team;  // A power of two. Above a warp, a block is one team.
  int threads;
  int64_t blocks;

  bool holds_rows() const { return access == Access::held_pack || access == Access::held_packs; }
  int64_t teams() const { return blocks * (threads / team); }
  // Teams that hold their column sums add them up within the block first.
  int64_t column_parts() const { return holds_rows() ? blocks : teams(); }

  static Plan of(int64_t rows, int64_t width, int element_bytes, bool sums_columns) {
    constexpr int kWarp = 32;
    const auto team_for = [](int64_t cells, int each) {
      return static_cast<int>(
          std::bit_ceil<uint64_t>(std::min<int64_t>(divide_up(cells, each), kLargestTeam)));
    };
    Plan plan{};
    if (element_bytes < 8 && width * element_bytes % kPackBytes == 0) {
      constexpr int64_t kThreadsAtOnce = 1 << 18;  // About what a large GPU holds.
      const int64_t packs = width * element_bytes / kPackBytes;
      const bool is_small = packs <= kBlockThreads && rows * packs <= kThreadsAtOnce;
      plan.team = team_for(packs, is_small ? 1 : kHeldPacks);
      plan.access = plan.team <= kBlockThreads ? Access::held_packs : Access::streamed_packs;
      if (is_small) plan.access = Access::held_pack;
    } else {
      plan.team = std::max(std::min(team_for(width, 4), kWarp), team_for(width, 32));
      plan.access = Access::streamed_elements;
    }
    plan.threads = plan.team > kWarp ? plan.team : kBlockThreads;

    // Each team has sums to hand in, so there are only enough to fill a large GPU.
    constexpr int64_t kThreadsThatSum = 1 << 16;
    const int64_t summing_threads = plan.access == Access::held_packs ? kThreadsThatSum : 2 * kThreadsThatSum;
    plan.blocks = std::min(divide_up(rows, plan.threads / plan.team),
                           sums_columns ? summing_threads / plan.threads : kMaxBlocks);
    return plan;
  }
};

}  // namespace backreel::detail::gpu::rows
