#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/primitives/alignment.h"
#include "cuda/runtime/grid.h"

namespace backreel::detail::gpu::rows {

constexpr int kRegisterPacks = 4;
constexpr int kMaxGroupSize = 1024;

// How rows map to threads. It depends on the shape and dtype alone, and so does the order of the sums.
struct Plan {
  enum class Access {
    register_pack,   // A thread keeps one pack of the row in registers: lowest latency for few rows.
    register_packs,  // It keeps kRegisterPacks, which puts enough loads in flight for many rows.
    streamed_packs,  // Each pass over a row reads it again, mostly from a cache.
    streamed_elements,
  };

  Access access;
  int group_size;  // A power of two. Above a warp, a block is one group.
  int threads;
  int64_t blocks;
  // The groups that take rows: a multiple of the weight rows, so that each keeps to one of them.
  int64_t groups;
  bool merges_in_block;  // Whether a block's groups add up their column sums before they write them.

  bool in_registers() const { return access == Access::register_pack || access == Access::register_packs; }
  int64_t partial_rows() const { return merges_in_block ? blocks : groups; }

  static Plan of(int64_t rows, int64_t width, int element_bytes, bool sums_columns, int64_t weight_rows = 1,
                 bool has_many_operands = false) {
    constexpr int kWarp = 32;
    const auto group_size_for = [](int64_t vectors, int each) {
      return static_cast<int>(
          std::bit_ceil<uint64_t>(std::min<int64_t>(divide_up(vectors, each), kMaxGroupSize)));
    };
    Plan plan{};
    const int64_t packs = width * element_bytes / kPackBytes;
    const bool has_packs = element_bytes < 8 && width * element_bytes % kPackBytes == 0;
    if (has_packs && has_many_operands && packs <= kBlockThreads) {
      plan.group_size = group_size_for(packs, 1);
      plan.access = Access::register_pack;
    } else if (has_packs && !has_many_operands) {
      constexpr int64_t kResidentThreads = 1 << 18;  // About what a large GPU holds.
      const bool is_small = packs <= kBlockThreads && rows * packs <= kResidentThreads;
      plan.group_size = group_size_for(packs, is_small ? 1 : kRegisterPacks);
      plan.access = plan.group_size <= kBlockThreads ? Access::register_packs : Access::streamed_packs;
      if (is_small) plan.access = Access::register_pack;
    } else {
      plan.group_size = std::max(std::min(group_size_for(width, 4), kWarp), group_size_for(width, 32));
      plan.access = Access::streamed_elements;
    }
    if (has_many_operands) plan.group_size = std::min(plan.group_size, kBlockThreads);
    plan.threads = plan.group_size > kWarp ? plan.group_size : kBlockThreads;

    // Each group writes partial column sums, so launch only enough groups to fill a large GPU.
    constexpr int64_t kSummingThreads = 1 << 16;
    const bool takes_many_registers = plan.access == Access::register_packs || has_many_operands;
    const int64_t max_threads = takes_many_registers ? kSummingThreads : 2 * kSummingThreads;
    const int per_block = plan.threads / plan.group_size;
    const int64_t max_groups = (sums_columns ? max_threads / plan.threads : kMaxBlocks) * per_block;
    plan.groups = std::min(rows, std::max<int64_t>(max_groups / weight_rows, 1) * weight_rows);
    plan.blocks = divide_up(plan.groups, per_block);
    plan.merges_in_block = plan.in_registers() && weight_rows == 1 && !has_many_operands;
    return plan;
  }
};

}  // namespace backreel::detail::gpu::rows
