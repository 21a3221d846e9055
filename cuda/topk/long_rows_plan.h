#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cuda/primitives/alignment.h"
#include "cuda/runtime/gpu_traits.h"
#include "ops/topk/topk_params.h"

namespace backreel::detail::gpu::selection {

// The shape of a launch of the long-row kernel. A block takes one piece of a bundle, which is `width`
// adjacent groups of one query. Its shared memory holds a workspace, the candidates of each row, and a tile
// for each warp.
struct LongRowsPlan {
  static constexpr int kRunScores = 32;  // What a thread takes of each tile.
  static constexpr int kWidestBundle = 4;
  static constexpr int kMaxPieces = 127;  // With their total, one for each thread of the smallest block.
  static constexpr int kCandidateBytes = 8;
  static constexpr int kWorkspaceBytes = 9472;
  // Offsets are 32-bit, and may run past a window's end by some tiles.
  static constexpr int64_t kLongest = TopKParams::kMaxLength - (1 << 20);
  // The allocator may add an eighth.
  static constexpr int64_t kMaxScratchBytes = 48'000'000;

  // With the gaps that spread its lanes over the banks.
  static constexpr int tile_bytes(int width, int score_bytes) {
    return (32 * kRunScores * score_bytes) + (32 / width * kPackBytes);
  }

  // How many blocks a multiprocessor has registers for. Where the tiles would leave no room for more anyway,
  // each thread gets more.
  static constexpr int most_resident(int threads, int width, int score_bytes) {
    return (threads == 512 || (width == 1 && score_bytes == 2) ? 1024 : 768) / threads;
  }

  int threads;  // 128, 256 or 512.
  int width;    // 1, 2 or 4.
  int score_bytes;
  int most_winners;  // In one row.
  int capacity;      // Candidates that a block can hold for each row.
  int64_t bundles;
  bool keeps_prefetching;
  int pieces = 1;  // Of each bundle.
  bool misleading_sample = false;

  int64_t blocks() const { return bundles * pieces; }
  BACKREEL_HOST_DEVICE int tiles_offset() const {
    return kWorkspaceBytes + (kCandidateBytes * width * capacity);
  }
  int shared_bytes() const { return tiles_offset() + (threads / 32 * tile_bytes(width, score_bytes)); }

  // Blocks on one multiprocessor.
  int resident(const GpuTraits& gpu) const {
    int blocks = most_resident(threads, width, score_bytes);
    while (blocks > 0 && shared_bytes() > gpu.shared_bytes_for_each(blocks)) --blocks;
    return blocks;
  }

  // Split rows need a list of candidates, and its length, for each row of each piece.
  int64_t lists() const { return pieces == 1 ? 0 : blocks() * width; }
  int64_t scratch_bytes() const { return lists() * ((kCandidateBytes * most_winners) + 4); }
};

// Small blocks hide the fixed steps of short rows behind each other. Large ones get through them sooner,
// which counts where rows are few, and cost nothing where the candidates limit the blocks anyway.
inline int best_threads(LongRowsPlan plan, int64_t length, const GpuTraits& gpu, bool rows_may_be_few) {
  const auto resident_with = [&](int threads) {
    plan.threads = threads;
    return plan.resident(gpu);
  };
  const int usual = resident_with(256);
  const int large = resident_with(512);
  const bool are_few = rows_may_be_few && plan.bundles <= int64_t{large} * gpu.multiprocessors;
  if (plan.width != 2 && (are_few || large == usual)) return 512;
  return plan.width == 1 && length < 32768 && 2 * resident_with(128) >= 3 * usual ? 128 : 256;
}

// With whole rows, or nothing if k is too large for shared memory.
inline std::optional<LongRowsPlan> plan_long_rows(const TopKParams& params, const GpuTraits& gpu,
                                                  bool rows_may_be_few) {
  constexpr int kStep = 16;  // Keeps the tiles on 128 bytes, and gives a sort whole sets.
  const int64_t winners = std::min(params.k, params.length);
  // Room for what passes a good bar, and for a sample. Less would also fill too soon after dropping the
  // losers.
  const int64_t least_capacity =
      std::max(std::min(params.length, winners * 5 / 3), std::clamp<int64_t>(params.length / 32, 512, 2048));
  if (params.length > LongRowsPlan::kLongest || least_capacity > gpu.shared_bytes_per_block) return {};

  const auto score_bytes = static_cast<int>(element_size(params.dtype));
  // Staying a batch ahead gains a few percent, but pushes out all that the L2 cache held. That takes a long
  // call to repay.
  const bool keeps_prefetching = params.rows() * params.length * score_bytes > int64_t{1} << 31;
  const int widest = params.inner > 2 ? LongRowsPlan::kWidestBundle : static_cast<int>(params.inner);
  for (int width = widest; width > 0; width /= 2) {
    LongRowsPlan plan{.threads = 256,
                      .width = width,
                      .score_bytes = score_bytes,
                      .most_winners = static_cast<int>(winners),
                      .capacity = static_cast<int>(divide_up(least_capacity, kStep) * kStep),
                      .bundles = params.outer * divide_up(params.inner, width),
                      .keeps_prefetching = keeps_prefetching};
    if (plan.resident(gpu) == 0) continue;
    plan.threads = best_threads(plan, params.length, gpu, rows_may_be_few);
    // Memory that no further block could use is free to take.
    const int spare = gpu.shared_bytes_for_each(plan.resident(gpu)) - plan.shared_bytes();
    plan.capacity += spare / (LongRowsPlan::kCandidateBytes * width * kStep) * kStep;
    return plan;
  }
  return {};
}

// As many as the GPU can run at once, if that leaves each warp a tile and each row twice its winners.
inline int useful_pieces(const LongRowsPlan& plan, int64_t length, const GpuTraits& gpu) {
  const int shortest = std::max(LongRowsPlan::kRunScores * plan.threads / plan.width, 2 * plan.most_winners);
  return static_cast<int>(
      std::min(int64_t{plan.resident(gpu)} * gpu.multiprocessors / plan.bundles, length / shortest));
}

// Into `pieces`, or as near to that as the limits allow.
inline LongRowsPlan split(LongRowsPlan plan, int pieces) {
  if (plan.bundles > kArrivalCounters) return plan;
  plan.pieces = std::clamp(pieces, 1, LongRowsPlan::kMaxPieces);
  while (plan.scratch_bytes() > LongRowsPlan::kMaxScratchBytes) --plan.pieces;
  return plan;
}

}  // namespace backreel::detail::gpu::selection
