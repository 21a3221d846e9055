#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cuda/primitives/alignment.h"
#include "cuda/runtime/gpu.h"
#include "cuda/topk/sample.h"
#include "ops/topk/topk_params.h"

namespace backreel::detail::gpu::topk {

// The launch configuration of the long-row kernel. A block takes one part of a row set: `width` adjacent
// groups of one query. Its shared memory holds a workspace, each row's candidates, and a tile per warp.
struct LongRowsPlan {
  static constexpr int kItemsPerThread = 32;  // In each tile.
  static constexpr int kMaxWidth = 4;
  static constexpr int kMaxParts = 127;  // Parts + 1 must not exceed the smallest block's threads.
  static constexpr int kCandidateBytes = 8;
  static constexpr int kWorkspaceBytes = 9472;
  // Offsets are 32-bit, and may run past a window's end by some tiles.
  static constexpr int64_t kMaxLength = TopKParams::kMaxLength - (1 << 20);
  // The allocator may add an eighth.
  static constexpr int64_t kMaxScratchBytes = 48'000'000;

  static constexpr int tile_bytes(int score_bytes) { return 32 * kItemsPerThread * score_bytes; }

  // The occupancy that registers allow. Where shared memory limits it anyway, threads get more registers.
  static constexpr int max_blocks_per_sm(int threads, int width, int score_bytes) {
    return (threads == 512 || (width == 1 && score_bytes == 2) ? 1024 : 768) / threads;
  }

  int threads;  // 128, 256 or 512.
  int width;    // 1, 2 or 4.
  int score_bytes;
  int max_selected;  // Per row: min(k, length).
  int capacity;      // Candidates per row.
  int64_t row_sets;
  bool prefetches;
  int max_sample_size = 0;
  int parts = 1;  // Per row set.
  bool force_fallback = false;

  int64_t blocks() const { return row_sets * parts; }
  BACKREEL_HOST_DEVICE int tiles_offset() const {
    return kWorkspaceBytes + (kCandidateBytes * width * capacity);
  }
  int shared_bytes() const { return tiles_offset() + (threads / 32 * tile_bytes(score_bytes)); }

  int blocks_per_sm(const GpuTraits& gpu) const {
    int blocks = max_blocks_per_sm(threads, width, score_bytes);
    while (blocks > 0 && shared_bytes() > gpu.shared_bytes_for_each(blocks)) --blocks;
    return blocks;
  }

  // Split rows need a list of candidates, and its length, for each row of each part.
  int64_t lists() const { return parts == 1 ? 0 : blocks() * width; }
  int64_t scratch_bytes() const { return lists() * ((kCandidateBytes * max_selected) + 4); }
};

// Small blocks overlap each other's sampling and selection, which dominate on shorter rows. Large blocks have
// lower latency, which counts with few rows, and are free where the candidates limit occupancy anyway.
inline int best_threads(LongRowsPlan plan, int64_t length, const GpuTraits& gpu, bool rows_may_be_few) {
  const auto blocks_with = [&](int threads) {
    plan.threads = threads;
    return plan.blocks_per_sm(gpu);
  };
  const int usual = blocks_with(256);
  const int large = blocks_with(512);
  const bool are_few = rows_may_be_few && plan.row_sets <= int64_t{large} * gpu.multiprocessors;
  if (plan.width != 2 && (are_few || large == usual)) return 512;
  return plan.width == 1 && length < 32768 && 2 * blocks_with(128) >= 3 * usual ? 128 : 256;
}

// An unsplit plan, or nothing if k is too large for shared memory.
inline std::optional<LongRowsPlan> plan_long_rows(const TopKParams& params, const GpuTraits& gpu,
                                                  bool rows_may_be_few) {
  constexpr int kStep = 16;  // Aligns the tiles to 128 bytes, and covers the sort's padding.
  const int64_t selected = std::min(params.k, params.length);
  // Holds the sample, and what passes a good threshold. Less would also refill too soon after a trim to k.
  const int64_t min_capacity =
      std::max(std::min(params.length, selected * 5 / 3), std::clamp<int64_t>(params.length / 32, 512, 2048));
  if (params.length > LongRowsPlan::kMaxLength || min_capacity > gpu.shared_bytes_per_block) return {};

  const auto score_bytes = static_cast<int>(element_size(params.dtype));
  // Prefetching the next batch gains a few percent but evicts all of L2, which only a long call repays.
  const bool prefetches = params.rows() * params.length * score_bytes > int64_t{1} << 31;
  const int max_width = params.inner > 2 ? LongRowsPlan::kMaxWidth : static_cast<int>(params.inner);
  for (int width = max_width; width > 0; width /= 2) {
    LongRowsPlan plan{.threads = 256,
                      .width = width,
                      .score_bytes = score_bytes,
                      .max_selected = static_cast<int>(selected),
                      .capacity = static_cast<int>(round_up(min_capacity, kStep)),
                      .row_sets = params.outer * divide_up(params.inner, width),
                      .prefetches = prefetches};
    if (plan.blocks_per_sm(gpu) == 0) continue;
    plan.threads = best_threads(plan, params.length, gpu, rows_may_be_few);
    // The candidates take any shared memory that costs no occupancy.
    const int spare = gpu.shared_bytes_for_each(plan.blocks_per_sm(gpu)) - plan.shared_bytes();
    plan.capacity += spare / (LongRowsPlan::kCandidateBytes * width * kStep) * kStep;
    return plan;
  }
  return {};
}

// The sample's traffic adds to the time, so a long row gets half the usual sample if the looser threshold
// still leaves its candidates room. With few rows for each SM, the longer selection would show instead.
inline int best_max_sample_size(const LongRowsPlan& plan, int64_t length, const GpuTraits& gpu,
                                bool rows_may_be_few) {
  const bool are_few = rows_may_be_few && plan.row_sets < int64_t{16} * gpu.multiprocessors;
  if (are_few || length <= 32768) return plan.capacity;
  const auto half = static_cast<int>(std::clamp<int64_t>(length / 64, 1024, plan.capacity));
  const Sample sample({0, length}, 0, half);
  return sample.safe_rank(plan.max_selected) * length / sample.size() <= plan.capacity ? half : plan.capacity;
}

// Enough parts for one wave, if that leaves each warp a tile and each part 2k scores.
inline int useful_parts(const LongRowsPlan& plan, int64_t length, const GpuTraits& gpu) {
  const int min_length =
      std::max(LongRowsPlan::kItemsPerThread * plan.threads / plan.width, 2 * plan.max_selected);
  return static_cast<int>(
      std::min(int64_t{plan.blocks_per_sm(gpu)} * gpu.multiprocessors / plan.row_sets, length / min_length));
}

// Into `parts`, or as many as the limits allow.
inline LongRowsPlan split(LongRowsPlan plan, int parts) {
  if (plan.row_sets > kArrivalCounters) return plan;
  plan.parts = std::clamp(parts, 1, LongRowsPlan::kMaxParts);
  while (plan.scratch_bytes() > LongRowsPlan::kMaxScratchBytes) --plan.parts;
  return plan;
}

}  // namespace backreel::detail::gpu::topk
