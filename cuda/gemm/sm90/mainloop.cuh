#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/primitives/promotion.cuh"

namespace backreel::detail::gpu::gemm_sm90 {

#ifndef LOOKAHEAD
#define LOOKAHEAD 1
#endif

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
template <class Gemm>
class WgmmaMainloop {
  using T = typename Gemm::Element;
  using Epilogue = typename Gemm::Epilogue;
  using MGrouped = typename Gemm::MGrouped;
  using KGrouped = typename Gemm::KGrouped;

 public:
  __device__ WgmmaMainloop(SharedStorage& shared, int warpgroup, Epilogue& epilogue)
      : shared_(shared), warpgroup_(warpgroup), epilogue_(epilogue) {}

  __device__ __forceinline__ void run(const Tile& tile, Accumulator& accumulator) {
    if constexpr (Gemm::kGathers && MGrouped::kB == Major::k) {
      if (warp_shuffle(tile.columns <= dealt_column(warpgroup_), 0)) return pass_over(steps_of<T>(tile));
    }
    constexpr int kInterval = kTensorCorePromotionSteps * kTileK<T>;
    accumulate_with_promotion<kInterval>(
        warp_shuffle(tile.k_end - tile.k_begin, 0), accumulator, [&](int k) BACKREEL_INLINE_LAMBDA {
          const int rows = warp_shuffle(tile.rows, 0);
          if (std::is_same_v<MGrouped, KGrouped> || warp_shuffle(tile.grouping == Grouping::m, 0)) {
            run_at_smallest_n<MGrouped>(rows, k, accumulator);
          } else {
            run_at_smallest_n<KGrouped>(rows, k, accumulator);
          }
        });
  }

 private:
  using Major = ptx::Major;
  static constexpr bool kIsTf32 = sizeof(T) == 4;
  template <Major Order>
  using Operand = ptx::SwizzledOperand<Box<T>, kIsTf32 ? Major::k : Order>;

  template <class Layout>
  __device__ __forceinline__ void run_at_smallest_n(int rows, int k, Accumulator& accumulator) {
    visit_smallest_height<Layout::kRowStep, kMaxTileRows>(rows, [&]<int N>() BACKREEL_INLINE_LAMBDA {
      if constexpr (kIsTf32 && (LOOKAHEAD == 2   ? Layout::kB
                                : LOOKAHEAD == 1 ? Layout::kA
                                                 : Major::k) == Major::mn) {
        loop_with_transposes<N, Layout::kA>(k, accumulator);
      } else {
        loop_over_k<N, Layout::kA, Layout::kB>(k, accumulator);
      }
    });
  }

  template <int N, Major A>
  __device__ __forceinline__ void loop_with_transposes(int k, Accumulator& accumulator) {
    const auto own_b = [&](Stage& stage) { return stage.b + (warpgroup_ * ptx::kWgmmaM * kSwizzleBytes); };
    const auto transpose = [&](int ahead) BACKREEL_INLINE_LAMBDA {
      const PipelineState<kStages> state{state_.count + ahead};
      Stage& stage = shared_.stages[state.stage()];
      shared_.pipeline.consumer_wait(state);
      const int warp = warp_in_warpgroup();
      if (warp < ptx::kWgmmaM / Box<T>::kRows) transpose_box(own_b(stage) + (warp * Box<T>::kBytes));
      const int box = (warpgroup_ * kWarpgroupWarps) + warp;
      if (A == Major::mn && box * Box<T>::kRows < N) transpose_box(stage.a + (box * Box<T>::kBytes));
      ptx::fence_proxy_async();
      shared_.transposed[(transposes_ + ahead) % 2].arrive();
    };
    transpose(0);
    if (k > kTileK<T>) transpose(1);
    int left = k;
#pragma unroll 1
    do {
      shared_.transposed[transposes_ % 2].wait(transposes_ / 2);
      Stage& stage = shared_.stages[state_.stage()];
      ptx::wgmma_group<N, 4>(accumulator, Operand<Major::k>{ptx::shared_address(own_b(stage))},
                             Operand<Major::k>{ptx::shared_address(stage.a)}, 0, left != k);
      if (left > 2 * kTileK<T>) transpose(2);
      ptx::wgmma_wait_all<N>(accumulator);
      release(state_);
      state_.advance();
      ++transposes_;
      left -= kTileK<T>;
    } while (left > 0);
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
#ifndef NO_FENCE
      if constexpr (Gemm::kGathers) ptx::fence_proxy_async();  // wgmma is to read what cp.async wrote.
#endif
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

  // For a warpgroup that has none of the tile's columns.
  __device__ __forceinline__ void pass_over(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, state_.advance()) {
      shared_.pipeline.consumer_wait(state_);
      release(state_);
      epilogue_.step();
    }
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

  __device__ void release(PipelineState<kStages> state) { shared_.release(state); }

  SharedStorage& shared_;
  int warpgroup_;
  Epilogue& epilogue_;
  PipelineState<kStages> state_;
  unsigned transposes_ = 0;
};

}  // namespace backreel::detail::gpu::gemm_sm90
