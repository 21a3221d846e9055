#pragma once

#include <array>
#include <limits>

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/primitives/alignment.h"

// The Hopper kernel's producer for a `b` whose rows lie scattered in a matrix, which TMA cannot load. A warp
// fills one consumer warpgroup's box of each stage by cp.async. A line of the box is 128 bytes of one row.
namespace backreel::detail::gpu::gemm_sm90 {

#ifndef GATHER_PREFETCH
#define GATHER_PREFETCH 2
#endif

// Where a warpgroup's first box of a tile comes from. A step of K moves it along the rows if they are
// K-major, and else to the next rows.
struct GatheredBox {
  const std::byte* matrix;
  int row_bytes;
  int row, end_row;  // Before the gather. Lines past the end, or past a row's bytes, are zeros.
  int byte;
};

template <class Gemm>
class Gatherer {
 public:
  __device__ Gatherer(const Gemm& gemm, SharedStorage& shared, int warpgroup)
      : gemm_(gemm), shared_(shared), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void load(const Tile& tile) {
    GatheredBox box = gemm_.gathered_box(tile, warpgroup_);
    const int steps = steps_of<typename Gemm::Element>(tile);
    Sources sources = sources_of(box, 0);
    for (int step = 0; step < steps; ++step) {
      if constexpr (Gemm::MGrouped::kB == ptx::Major::k) {
        copy(box, sources, box.row < box.end_row);
        if (GATHER_PREFETCH > 0 && tile.is_top_of_band)
          prefetch(box, sources, GATHER_PREFETCH * kSwizzleBytes);
        box.byte += kSwizzleBytes;
      } else {
        const Sources next = sources_of(box, kLines);
        const Sources later = sources_of(box, GATHER_PREFETCH * kLines);
        copy(box, sources, true);
        if (GATHER_PREFETCH > 0 && tile.is_top_of_band) prefetch(box, later, 0);
        sources = next;
        box.row += kLines;
      }
    }
  }

 private:
  static constexpr int kLines = ptx::kWgmmaM;
  static constexpr int kLanesPerLine = kSwizzleBytes / kPackBytes;
  static constexpr int kLinesPerCopy = kWarpThreads / kLanesPerLine;

  // For a lane's share of the box's lines, their rows in the matrix, or -1.
  using Sources = std::array<int, kLines / kWarpThreads>;

  __device__ Sources sources_of(const GatheredBox& box, int rows_ahead) const {
    Sources sources;
#pragma unroll
    for (int i = 0; i < sources.size(); ++i) {
      const int row = box.row + rows_ahead + (i * kWarpThreads) + lane_index();
      sources[i] = row < box.end_row ? gemm_.source_of(row) : -1;
    }
    return sources;
  }

  __device__ __forceinline__ void copy(const GatheredBox& box, const Sources& sources, bool is_read) {
    const int chunk = lane_index() % kLanesPerLine;
    const int byte = box.byte + (chunk * kPackBytes);
    const uint32_t first = ptx::shared_address(shared_.stages[state_.stage()].b) +
                           swizzled_offset((warpgroup_ * kLines) + (lane_index() / kLanesPerLine), chunk);
    const int least_read = byte < box.row_bytes ? 0 : std::numeric_limits<int>::max();
    const std::byte* const column = box.matrix + byte;
    ptx::Mbarrier& full = shared_.pipeline.producer_acquire(state_);
    if (is_read) {
#pragma unroll
      for (int line = 0; line < kLines; line += kLinesPerCopy) {
        const int source = warp_shuffle(sources[line / kWarpThreads], line + (lane_index() / kLanesPerLine));
        const uint32_t place = (first ^ (line % 8 * kPackBytes)) + (line * kSwizzleBytes);  // Linear in XOR.
        ptx::cp_async_or_zeros(place, ptx::mad_wide(source, box.row_bytes, column), source < least_read);
      }
    }
    full.arrive_after_cp_async();
    state_.advance();
  }

  static __device__ void prefetch(const GatheredBox& box, const Sources& sources, int bytes_ahead) {
    const int byte = box.byte + bytes_ahead;
#pragma unroll
    for (const int source : sources) {
      if (source >= 0 && byte < box.row_bytes) {
        ptx::prefetch_l2(ptx::mad_wide(source, box.row_bytes, box.matrix + byte));
      }
    }
  }

  const Gemm& gemm_;
  SharedStorage& shared_;
  int warpgroup_;
  PipelineState<kStages> state_;
};

template <class Gemm>
__device__ void gather(const Gemm& gemm, SharedStorage& shared, int warpgroup) {
  Gatherer<Gemm> gatherer(gemm, shared, warpgroup);
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    const Tile tile = shared.wait_for_tile(queue);
    if (tile.rows == 0) break;
    gatherer.load(tile);
  }
}

}  // namespace backreel::detail::gpu::gemm_sm90
