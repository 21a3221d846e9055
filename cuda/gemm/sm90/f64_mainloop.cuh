#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

namespace backreel::detail::gpu::gemm_sm90 {

// The mainloop for f32 that may not be rounded to TF32. Hopper's f64 tensor cores have the peak rate of its
// f32 CUDA cores, and need far fewer instructions to reach it. So it widens the operands, and rounds only the
// result. A warp has the same elements as under wgmma, which lets the epilogue serve both.
template <class Gemm>
class F64Mainloop {
 public:
  __device__ F64Mainloop(SharedStorage& shared, int warpgroup, typename Gemm::Epilogue& /*epilogue*/)
      : shared_(shared), column_((warpgroup * ptx::kWgmmaM) + (warp_in_warpgroup() * 16)) {}

  __device__ __forceinline__ void run(const Tile& tile, Accumulator& accumulator) {
    Sums sums = {};
    const int steps = steps_of<float>(tile);
    const auto run_as = [&]<class Layout>() {
      visit_smallest_height<Layout::kRowStep, kMaxF64TileRows>(
          tile.rows, [&]<int N>() { loop_over_k<N, Layout::kA, Layout::kB>(steps, sums); });
    };
    if (tile.grouping == Grouping::m) {
      run_as.template operator()<typename Gemm::MGrouped>();
    } else {
      run_as.template operator()<typename Gemm::KGrouped>();
    }
#pragma unroll
    for (int i = 0; i < std::extent_v<Accumulator>; ++i) {
      accumulator[i] = i < std::extent_v<Sums> ? static_cast<float>(sums[i]) : 0;
    }
  }

 private:
  using Major = ptx::Major;
  using Sums = double[kMaxF64TileRows / 2];
  static constexpr int kSide = Box<float>::kRows;
  static constexpr int kSliceK = 8;

  // A lane's two elements of the 8 x 8 block at `index` along M or N. It takes adjacent ones along K, and not
  // those that mma names, which changes no product as both operands do so.
  template <Major Order>
  static __device__ double2 fragment(const std::byte* operand, int index, int slice) {
    const int own = lane_index() / 4;
    const int k = lane_index() % 4 * 2;
    if constexpr (Order == Major::k) {
      const int place = (swizzled_offset(own, k / 4) + (k % 4 * 4)) ^ (slice * kSliceK * 4);
      const float2 pair = *reinterpret_cast<const float2*>(operand + (index * kSwizzleBytes) + place);
      return {pair.x, pair.y};
    } else {
      const std::byte* const lines =
          operand + (index / kSide * Box<float>::kBytes) + (slice * kSliceK * kSwizzleBytes);
      const auto at = [&](int line) {
        const int place = (swizzled_offset(line, own / 4) + (own % 4 * 4)) ^ (index % kSide * 4);
        return *reinterpret_cast<const float*>(lines + place);
      };
      return {at(k), at(k + 1)};
    }
  }

  template <int N, Major A, Major B>
  __device__ __forceinline__ void loop_over_k(int steps, Sums& sums) {
#pragma unroll 1
    for (; steps > 0; --steps, state_.advance()) {
      const Stage& stage = shared_.stages[state_.stage()];
      shared_.pipeline.consumer_wait(state_);
#pragma unroll 2
      for (int slice = 0; slice < kSide / kSliceK; ++slice) {
        const double2 top = fragment<B>(stage.b, column_, slice);
        const double2 bottom = fragment<B>(stage.b, column_ + 8, slice);
#pragma unroll
        for (int row = 0; row < N; row += 8) {
          ptx::mma_sync_f64(&sums[row / 2], top, bottom, fragment<A>(stage.a, row, slice));
        }
      }
      __syncwarp();
      shared_.release(state_);
    }
  }

  SharedStorage& shared_;
  int column_;
  PipelineState<kStages> state_;
};

}  // namespace backreel::detail::gpu::gemm_sm90
