#pragma once

#include "cuda/gemm/promotion.cuh"
#include "cuda/gemm/sm90/epilogue.cuh"

namespace backreel::detail::gpu::hopper {

// Turns a box of f32 about its diagonal, in place. A whole warp calls it.
__device__ inline void transpose_box(std::byte* box) {
  constexpr int kSide = kBoxSide<float>;
  const int lane = lane_index();
  float column[kSide];
#pragma unroll
  for (int line = 0; line < kSide; ++line) {
    column[line] = reinterpret_cast<float*>(box + swizzled_offset(line, lane / 4))[lane % 4];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kSide; i += 4) {
    *reinterpret_cast<float4*>(box + swizzled_offset(lane, i / 4)) = {column[i], column[i + 1], column[i + 2],
                                                                      column[i + 3]};
  }
}

// A warpgroup that multiplies. It computes the transpose of its part of each tile, b^T a^T, because only a
// wgmma's second operand can vary in width: so a tile costs as much as it has rows, to the nearest 16.
template <class T, bool BIsColumnMajor>
class Consumer {
 public:
  __device__ Consumer(const Job& job, Shared& shared, int warpgroup)
      : shared_(shared), warpgroup_(warpgroup), writer_(job, shared, warpgroup) {}

  __device__ __forceinline__ void run() {
    ptx::WgmmaSums sums = {};
    for (unsigned count = 0;; ++count) {
      const Tile& tile = shared_.await_tile(count);
      if (tile.rows == 0) break;
      multiply(tile, sums);
      writer_.take(tile, sums);
    }
    writer_.finish();
  }

 private:
  static constexpr int kSide = kBoxSide<T>;
  static constexpr int kSliceDepth = kSide / ptx::kSlicesPerBox;

  __device__ __forceinline__ void multiply(const Tile& tile, ptx::WgmmaSums& sums) {
    constexpr int kLongestRun = kStepsInTensorCoreRun * kSide;
    sum_in_runs<kLongestRun>(from_lane(tile.depth_end - tile.depth_begin, 0), sums, [&](int run) {
      const int rows = from_lane(tile.rows, 0);
      if (from_lane(tile.split == GmmParams::Split::rows, 0)) {
        multiply_narrowest<kRowStepByRows, true, BIsColumnMajor>(rows, run, sums);
      } else {
        multiply_narrowest<kRowStepByDepth, false, false>(rows, run, sums);
      }
    });
  }

  // Searches the multiples of Unit for the narrowest width that holds the rows. Each width has a loop of its
  // own, since ptxas serialises the wgmmas of a loop that mixes them.
  template <int Unit, bool ADepthIsAdjacent, bool BDepthIsAdjacent, int Least = Unit, int Most = kMaxTileRows>
  __device__ __forceinline__ void multiply_narrowest(int rows, int depth, ptx::WgmmaSums& sums) {
    constexpr int kMiddle = (Least + Most) / 2 / Unit * Unit;
    if constexpr (Least == Most) {
      multiply_run<Least, ADepthIsAdjacent, BDepthIsAdjacent>(depth, sums);
    } else if (rows <= kMiddle) {
      multiply_narrowest<Unit, ADepthIsAdjacent, BDepthIsAdjacent, Least, kMiddle>(rows, depth, sums);
    } else {
      multiply_narrowest<Unit, ADepthIsAdjacent, BDepthIsAdjacent, kMiddle + Unit, Most>(rows, depth, sums);
    }
  }

  // The previous tile is written out in the shadow of these wgmmas. A wide tile always has a batch in flight.
  // A narrow one waits for memory instead, and gains more from handing each stage back at once.
  template <int Width, bool ADepthIsAdjacent, bool BDepthIsAdjacent>
  __device__ __forceinline__ void multiply_run(int depth, ptx::WgmmaSums& sums) {
    constexpr int kInFlight = Width > kMaxTileRows / 2 ? 1 : 0;
    int left = depth;
#pragma unroll 1
    do {
      Stage& stage = shared_.stages[consumed_ % kStages];
      std::byte* const own_b = stage.b + (warpgroup_ * ptx::kWgmmaSide * kBoxLineBytes);
      shared_.filled[consumed_ % kStages].wait_for_phase(consumed_ / kStages);
      constexpr bool kTurns = sizeof(T) == 4;
      if constexpr (kTurns && !BDepthIsAdjacent) make_depth_adjacent<ADepthIsAdjacent>(stage.a, own_b, Width);
      const ptx::WgmmaOperand<T, BDepthIsAdjacent || kTurns> b{ptx::shared_address(own_b)};
      const ptx::WgmmaOperand<T, ADepthIsAdjacent || kTurns> a{ptx::shared_address(stage.a)};

      const bool is_first = left == depth;
      // The last rows of a group may not fill a box. Slices that hold only zeros are skipped.
      if (ADepthIsAdjacent || left > kSide - kSliceDepth) {
        ptx::start_batch<Width, ptx::kSlicesPerBox>(sums, b, a, 0, !is_first);
      } else {
        int slice = 0;
#pragma unroll 1
        do {
          ptx::start_batch<Width, 1>(sums, b, a, slice, !is_first || slice > 0);
        } while (++slice * kSliceDepth < left);
      }
      ptx::wait_for_batches<kInFlight>();
      if (kInFlight == 0 || !is_first) release_stage(consumed_ - kInFlight);
      ++consumed_;
      writer_.make_progress();
      left -= kSide;
    } while (left > 0);
    ptx::wait_for_sums<Width>(sums);
    if constexpr (kInFlight > 0) release_stage(consumed_ - 1);
  }

  // TF32 wgmmas read only that orientation.
  template <bool ADepthIsAdjacent>
  __device__ void make_depth_adjacent(std::byte* a, std::byte* own_b, int rows) const {
    const int warp = warp_in_warpgroup();
    if (warp < ptx::kWgmmaSide / kSide) transpose_box(own_b + (warp * kBoxBytes<T>));
    if constexpr (ADepthIsAdjacent) {
      ptx::fence_shared_writes();
      sync_warpgroup(warpgroup_);
    } else {
      const int box = (warpgroup_ * kWarpgroupWarps) + warp;
      if (box * kSide < rows) transpose_box(a + (box * kBoxBytes<T>));
      ptx::fence_shared_writes();
      sync_consumers();
    }
  }

  __device__ void release_stage(unsigned count) {
    if (lane_index() < kClusterBlocks) shared_.emptied[count % kStages].arrive_in_block(lane_index());
  }

  Shared& shared_;
  int warpgroup_;
  unsigned consumed_ = 0;
  Writer<T> writer_;
};

}  // namespace backreel::detail::gpu::hopper
