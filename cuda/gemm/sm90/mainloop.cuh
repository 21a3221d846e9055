#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/primitives/promotion.cuh"

namespace backreel::detail::gpu::gemm_sm90 {

// Transposes a box of f32 in place. A whole warp calls it.
__device__ inline void transpose_box(std::byte* box) {
  constexpr int kSide = Box<float>::kRows;
  const int lane = lane_index();
  float column[kSide];
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    column[row] = reinterpret_cast<float*>(box + swizzled_offset(row, lane / 4))[lane % 4];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kSide; i += 4) {
    *reinterpret_cast<float4*>(box + swizzled_offset(lane, i / 4)) = {column[i], column[i + 1], column[i + 2],
                                                                      column[i + 3]};
  }
}

// The Hopper kernel's mainloop, run by each consumer warpgroup. It swaps the operands, and computes its part
// of a tile as b^T a^T, because only a wgmma's N can vary: so a tile costs as much as it has rows, rounded up
// to 16, or to 64 if K-grouped. It calls `Epilogue::step` once a stage, which lets the previous tile's
// epilogue overlap its wgmmas.
template <class T, ptx::Major BOrder, class Epilogue>
class Mainloop {
 public:
  __device__ Mainloop(SharedStorage& shared, int warpgroup, Epilogue& epilogue)
      : shared_(shared), warpgroup_(warpgroup), epilogue_(epilogue) {}

  __device__ __forceinline__ void run(const Tile& tile, Accumulator& accumulator) {
    constexpr int kInterval = kTensorCorePromotionSteps * kTileK<T>;
    accumulate_with_promotion<kInterval>(warp_shuffle(tile.k_end - tile.k_begin, 0), accumulator, [&](int k) {
      const int rows = warp_shuffle(tile.rows, 0);
      if (warp_shuffle(tile.grouping == Grouping::m, 0)) {
        run_at_smallest_n<kMGroupedRowStep, Major::k, BOrder>(rows, k, accumulator);
      } else {
        run_at_smallest_n<kKGroupedRowStep, Major::mn, Major::mn>(rows, k, accumulator);
      }
    });
  }

 private:
  using Major = ptx::Major;
  static constexpr bool kIsTf32 = sizeof(T) == 4;
  template <Major Order>
  using Operand = ptx::SwizzledOperand<Box<T>, kIsTf32 ? Major::k : Order>;

  // A binary search of the multiples of Step for the smallest N that holds the rows. Each N has a loop of its
  // own, since ptxas serialises the wgmmas of a loop that mixes them.
  template <int Step, Major A, Major B, int Min = Step, int Max = kMaxTileRows>
  __device__ __forceinline__ void run_at_smallest_n(int rows, int k, Accumulator& accumulator) {
    constexpr int kMiddle = (Min + Max) / 2 / Step * Step;
    if constexpr (Min == Max) {
      loop_over_k<Min, A, B>(k, accumulator);
    } else if (rows <= kMiddle) {
      run_at_smallest_n<Step, A, B, Min, kMiddle>(rows, k, accumulator);
    } else {
      run_at_smallest_n<Step, A, B, kMiddle + Step, Max>(rows, k, accumulator);
    }
  }

  // With a large N, a group of wgmmas is always in flight. A small one is bound by memory, and gains more
  // from releasing each stage at once.
  template <int N, Major A, Major B>
  __device__ __forceinline__ void loop_over_k(int k, Accumulator& accumulator) {
    constexpr int kInFlight = N > kMaxTileRows / 2 ? 1 : 0;
    int left = k;
#pragma unroll 1
    do {
      Stage& stage = shared_.stages[state_.stage()];
      std::byte* const own_b = stage.b + (warpgroup_ * ptx::kWgmmaM * kSwizzleBytes);
      shared_.pipeline.consumer_wait(state_);
      if constexpr (kIsTf32 && B == Major::mn) make_k_major<A>(stage.a, own_b, N);
      const Operand<B> b{ptx::shared_address(own_b)};
      const Operand<A> a{ptx::shared_address(stage.a)};

      const bool is_first = left == k;
      // The last rows of a K-group may not fill a box. Slices that hold only zeros are skipped.
      if (A == Major::k || left > kTileK<T> - ptx::kWgmmaK<T>) {
        ptx::wgmma_group<N, Operand<A>::kSlices>(accumulator, b, a, 0, !is_first);
      } else {
        int slice = 0;
#pragma unroll 1
        do {
          ptx::wgmma_group<N, 1>(accumulator, b, a, slice, !is_first || slice > 0);
        } while (++slice * ptx::kWgmmaK<T> < left);
      }
      ptx::wgmma_wait<kInFlight>();
      if (kInFlight == 0 || !is_first) release(state_.minus(kInFlight));
      state_.advance();
      epilogue_.step();
      left -= kTileK<T>;
    } while (left > 0);
    ptx::wgmma_wait_all<N>(accumulator);
    if constexpr (kInFlight > 0) release(state_.minus(1));
  }

  // TF32 wgmmas read only K-major operands.
  template <Major A>
  __device__ void make_k_major(std::byte* a, std::byte* own_b, int rows) const {
    const int warp = warp_in_warpgroup();
    if (warp < ptx::kWgmmaM / Box<T>::kRows) transpose_box(own_b + (warp * Box<T>::kBytes));
    if constexpr (A == Major::k) {
      ptx::fence_proxy_async();
      sync_warpgroup(warpgroup_);
    } else {
      const int box = (warpgroup_ * kWarpgroupWarps) + warp;
      if (box * Box<T>::kRows < rows) transpose_box(a + (box * Box<T>::kBytes));
      ptx::fence_proxy_async();
      sync_consumers();
    }
  }

  __device__ void release(PipelineState<kStages> state) {
    if (lane_index() < kClusterBlocks)
      ptx::arrive_remote(shared_.pipeline.empty_barrier(state), lane_index());
  }

  SharedStorage& shared_;
  int warpgroup_;
  Epilogue& epilogue_;
  PipelineState<kStages> state_;
};

}  // namespace backreel::detail::gpu::gemm_sm90
