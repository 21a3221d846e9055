#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/gemm/sm90/tf32_operands.cuh"
#include "cuda/primitives/promotion.cuh"

namespace backreel::detail::gpu::gemm_sm90 {

// The Hopper kernel's mainloop, run by each consumer warpgroup. It swaps the operands, and computes its part
// of a tile as b^T a^T, because only a wgmma's N can vary: so a tile costs as much as it has rows, rounded up
// to its layout's step. It calls `Epilogue::step` once a stage, which lets the previous tile's epilogue
// overlap its wgmmas.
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
  template <Major Order>
  using Operand = ptx::SwizzledOperand<Box<T>, Order>;

  template <class Layout>
  __device__ __forceinline__ void run_at_smallest_n(int rows, int k, Accumulator& accumulator) {
    visit_smallest_height<Layout::kRowStep, kMaxTileRows>(rows, [&]<int N>() BACKREEL_INLINE_LAMBDA {
      if constexpr (sizeof(T) == 4 && Layout::kB == Major::mn) {
        loop_from_registers<N, Layout::kA>(k, accumulator);
      } else {
        loop_over_k<N, Layout::kA, Layout::kB>(k, accumulator);
      }
    });
  }

  // For TF32 with an N-major b. The other warpgroup's wgmmas run while this one loads its registers. Each
  // warp transposes one box of an M-major a, a stage ahead.
  template <int N, Major A>
  __device__ __forceinline__ void loop_from_registers(int k, Accumulator& accumulator) {
    constexpr bool kTransposes = A == Major::mn;
    const auto prepare = [&](PipelineState<kStages> state) {
      shared_.pipeline.consumer_wait(state);
      if constexpr (kTransposes) {
        const int box = (warpgroup_ * kWarpgroupWarps) + warp_in_warpgroup();
        if (box * Box<T>::kRows < N) {
          transpose_box_evens_first(shared_.stages[state.stage()].a + (box * Box<T>::kBytes));
        }
        ptx::fence_proxy_async();
        shared_.transposed.arrive();
      }
    };
    if constexpr (kTransposes) prepare(state_);
    int left = k;
#pragma unroll 1
    do {
      if constexpr (!kTransposes) prepare(state_);
      const Stage& stage = shared_.stages[state_.stage()];
      const Tf32Columns b = load_columns<kTransposes>(stage, warpgroup_);
      if constexpr (kTransposes) shared_.transposed.wait(transposes_++);
      ptx::wgmma_group<N, Tf32Columns::kSlices>(
          accumulator, b, Operand<Major::k>{ptx::shared_address(stage.a)}, 0, left != k);
      state_.advance();
      left -= kTileK<T>;
      if (kTransposes && left > 0) prepare(state_);
      ptx::wgmma_wait_for<N>(accumulator);
      shared_.release(state_.minus(1));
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
      if constexpr (Gemm::kGathers) ptx::fence_proxy_async();  // wgmma is to read what cp.async wrote.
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
      if (kInFlight == 0 || !is_first) shared_.release(state_.minus(kInFlight));
      state_.advance();
      epilogue_.step();
      left -= kTileK<T>;
    } while (left > 0);
    ptx::wgmma_wait_for<N>(accumulator);
    if constexpr (kInFlight > 0) shared_.release(state_.minus(1));
  }

  // For a warpgroup that has none of the tile's columns.
  __device__ __forceinline__ void pass_over(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, state_.advance()) {
      shared_.pipeline.consumer_wait(state_);
      shared_.release(state_);
      epilogue_.step();
    }
  }

  SharedStorage& shared_;
  int warpgroup_;
  Epilogue& epilogue_;
  PipelineState<kStages> state_;
  unsigned transposes_ = 0;
};

}  // namespace backreel::detail::gpu::gemm_sm90
