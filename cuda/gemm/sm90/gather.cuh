#pragma once

#include <array>

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/primitives/alignment.h"

// The Hopper kernel's producer for a `b` whose rows lie scattered in a matrix, which TMA cannot load. Two
// warps fill each stage's b by cp.async, eight lanes to a line of 128 bytes.
//
// Beside running wgmmas a warp issues only about 150 instructions in a stage's time. So the code is shaped to
// leave one multiply-add, or less, for each copy.
namespace backreel::detail::gpu::gemm_sm90 {

// Row i of the operand is row `Gemm::source_of(i)` of this dense matrix.
struct GatheredMatrix {
  const std::byte* data;
  uint32_t row_bytes;
};

template <class Gemm>
class Gatherer {
  using T = typename Gemm::Element;

 public:
  __device__ Gatherer(const Gemm& gemm, SharedStorage& shared, int warp)
      : gemm_(gemm), shared_(shared), warp_(warp) {}

  // The rows are the tile's columns, and a step moves along them. A warp fills one consumer warpgroup's box.
  // Lines past the last row repeat it, and nothing reads their results.
  __device__ __forceinline__ void load_k_major(const Tile& tile) {
    const GatheredMatrix& matrix = gemm_.gathered(tile);
    const int first_row = tile.column + dealt_column(warp_);
    const int last_row = tile.column + tile.columns - 1;
    std::array<uint32_t, kBoxLines / kLinesPerCopy> sources;
#pragma unroll
    for (int i = 0; i < sources.size(); ++i) {
      sources[i] = gemm_.source_of(min(first_row + (i * kLinesPerCopy) + own_line(), last_row));
    }
    const int steps = steps_of<T>(tile);
    uint32_t byte = own_chunk() * kPackBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, byte += kSwizzleBytes) {
      fill_stage(warp_ * kBoxLines, [&](const auto& copy) {
        if (first_row > last_row) return;
        const auto lines = locate(matrix, byte, sources);
#pragma unroll
        for (int i = 0; i < lines.size(); ++i) copy(i * kLinesPerCopy, lines[i], byte >= matrix.row_bytes);
      });
    }
  }

  // The rows are the tile's K, and a step moves to the next. A warp takes half of them, for both boxes. Lines
  // past the last row are zeros, since zero times another group's infinity would be NaN.
  __device__ __forceinline__ void load_mn_major(const Tile& tile) {
    const GatheredMatrix& matrix = gemm_.gathered(tile);
    const uint32_t byte = (block_column(tile) * sizeof(T)) + (own_chunk() * kPackBytes);
    const auto source_of = [&](int first_row) {
      return first_row + lane_index() < tile.k_end ? gemm_.source_of(first_row + lane_index()) : 0;
    };
    const int steps = steps_of<T>(tile);
    int first_row = tile.k_begin + (warp_ * kWarpThreads);
    uint32_t source = source_of(first_row);
    uint32_t next_source = source_of(first_row + kBoxLines);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, first_row += kBoxLines) {
      std::array<uint32_t, kWarpThreads / kLinesPerCopy> sources;
#pragma unroll
      for (int i = 0; i < sources.size(); ++i) {
        sources[i] = warp_shuffle(source, (i * kLinesPerCopy) + own_line());
      }
      const auto lines = locate(matrix, byte, sources);
      const int rows = tile.k_end - first_row;
      fill_stage(warp_ * kWarpThreads, [&](const auto& copy) {
        // Here, because ptxas makes the wait for a stage wait for all loads too.
        source = next_source;
        next_source = source_of(first_row + (2 * kBoxLines));
        const auto copy_all = [&](const auto& is_past_end) {
#pragma unroll
          for (int i = 0; i < lines.size(); ++i) {
#pragma unroll
            for (int box = 0; box < kConsumers; ++box) {
              copy((box * kBoxLines) + (i * kLinesPerCopy), lines[i] + (box * kSwizzleBytes),
                   byte + (box * kSwizzleBytes) >= matrix.row_bytes || is_past_end(i * kLinesPerCopy));
            }
          }
        };
        if (rows >= kWarpThreads) return copy_all([](int) { return false; });
        copy_all([&](int line) { return line + own_line() >= rows; });
      });
    }
  }

 private:
  static constexpr int kBoxLines = Box<T>::kRows;
  static constexpr int kLanesPerLine = kSwizzleBytes / kPackBytes;
  static constexpr int kLinesPerCopy = kWarpThreads / kLanesPerLine;
  static_assert(kGatherWarps == kConsumers && kGatherWarps * kWarpThreads == kBoxLines);

  static __device__ int own_line() { return lane_index() / kLanesPerLine; }
  static __device__ int own_chunk() { return lane_index() % kLanesPerLine; }

  // The empty statements keep the compiler from splitting the multiply-adds, to hoist half of each.
  template <size_t Count>
  static __device__ __forceinline__ auto locate(const GatheredMatrix& matrix, uint32_t byte,
                                                std::array<uint32_t, Count>& sources) {
    const std::byte* column = matrix.data + byte;
    asm volatile("" : "+l"(column));
    std::array<const std::byte*, Count> lines;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      asm volatile("" : "+r"(sources[i]));
      lines[i] = column + (uint64_t{sources[i]} * matrix.row_bytes);
    }
    return lines;
  }

  // `issue` gets copy(line, source, is_zeros), whose line is a multiple of kLinesPerCopy after `first_line`.
  template <class Issue>
  __device__ __forceinline__ void fill_stage(int first_line, const Issue& issue) {
    const uint32_t first = ptx::shared_address(shared_.stages[state_.stage()].b) +
                           swizzled_offset(first_line + own_line(), own_chunk());
    ptx::Mbarrier& full = shared_.pipeline.producer_acquire(state_);
    issue([first](int line, const std::byte* source, bool is_zeros) {
      // The swizzle is linear in XOR.
      ptx::cp_async_or_zeros((first ^ (line % 8 * kPackBytes)) + (line * kSwizzleBytes), source, is_zeros);
    });
    full.arrive_after_cp_async();
    state_.advance();
  }

  const Gemm& gemm_;
  SharedStorage& shared_;
  int warp_;
  PipelineState<kStages> state_;
};

template <class Gemm>
__device__ void gather(const Gemm& gemm, SharedStorage& shared, int warp) {
  Gatherer<Gemm> gatherer(gemm, shared, warp);
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    const Tile tile = shared.wait_for_tile(queue);
    if (tile.rows == 0) break;
    if constexpr (Gemm::MGrouped::kB == ptx::Major::k) {
      gatherer.load_k_major(tile);
    } else {
      gatherer.load_mn_major(tile);
    }
  }
}

}  // namespace backreel::detail::gpu::gemm_sm90
