#pragma once

#include "cuda/gemm/launchers.h"
#include "cuda/gemm/sm80/accumulator.cuh"
#include "cuda/gemm/tile_cursor.cuh"
#include "cuda/primitives/promotion.cuh"

// Grouped matmul for sm_80 and later, in every type but f64. A block of four warps takes a 128x128 tile, a
// quarter each, in a multistage mainloop fed by cp.async.
namespace backreel::detail::gpu {
namespace gemm_sm80 {

constexpr int kBlocksPerSm = 2;

template <class Accumulator, class Stages>
__device__ Accumulator accumulate(Stages stages, int64_t k) {
  Accumulator accumulator;
  if (k == 0) return accumulator;
  accumulate_with_promotion<Accumulator::kPromotionInterval>(k, accumulator.values, [&](int length) {
    accumulator = {};
    stages.start(length);
    accumulator.mainloop(stages);
    __syncthreads();  // The stages are free for another use.
  });
  return accumulator;
}

// By way of shared memory, which turns each lane's scattered values into whole rows.
template <class Out, class Stages, class Accumulator>
__device__ void epilogue(const Accumulator& accumulator, const GmmParams& params, const GemmProblem& tile,
                         std::byte* shared) {
  static_assert(sizeof(Staged<Out>) * (kThreads / kWarpThreads) <= kStages * kStageBytes);
  Staged<Out>& staged = reinterpret_cast<Staged<Out>*>(shared)[warp_index()];
  accumulator.template write_to<Stages>(staged);
  __syncwarp();

  Out* out =
      static_cast<Out*>(params.out) + tile.out_offset + (warp_first_row() * params.n) + warp_first_column();
  const auto rows = static_cast<int>(std::min<int64_t>(tile.m - warp_first_row(), kWarpTile));
  const auto columns = static_cast<int>(std::min<int64_t>(tile.n - warp_first_column(), kWarpTile));
  const auto copy_as = [&]<class Cell>() {
    constexpr int kPerRow = kWarpTile / Cell::kCount;
#pragma unroll 4
    for (int i = lane_index(); i < rows * kPerRow; i += kWarpThreads) {
      const int row = i / kPerRow;
      const int column = i % kPerRow * Cell::kCount;
      if (column >= columns) continue;
      *reinterpret_cast<Cell*>(out + (row * params.n) + column) =
          *reinterpret_cast<Cell*>(&staged[row][column]);
    }
  };
  if (params.n % Pack<Out>::kCount == 0 && is_aligned(params.out)) {
    copy_as.template operator()<Pack<Out>>();
  } else {
    copy_as.template operator()<Pack<Out, 1>>();
  }
}

template <class Accumulator, bool AColumnMajor, bool BColumnMajor, bool Aligned>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gmm_portable(const __grid_constant__ GmmParams params) {
  using T = typename Accumulator::Element;
  using Operands = Stages<T, AColumnMajor, BColumnMajor, Aligned>;
  extern __shared__ __align__(128) std::byte shared[];
  TileCursor<kTile> cursor(params);
  GemmProblem tile;
  for (int64_t index = blockIdx.x; cursor.find(index, tile); index += gridDim.x) {
    const Accumulator accumulator =
        accumulate<Accumulator>(Operands(params.a, params.b, tile, shared), tile.k);
    if (sizeof(T) == 4 || (AColumnMajor && params.out_dtype == f32)) {
      epilogue<float, Operands>(accumulator, params, tile, shared);
    } else {
      epilogue<T, Operands>(accumulator, params, tile, shared);
    }
    __syncthreads();  // The epilogue reuses the stages' memory.
  }
}

template <class Accumulator, bool Aligned>
auto kernel_for_layout(const GmmParams& params) {
  if (params.grouping == Grouping::k) return gmm_portable<Accumulator, true, false, Aligned>;
  return params.b.column_major ? gmm_portable<Accumulator, false, true, Aligned>
                               : gmm_portable<Accumulator, false, false, Aligned>;
}

}  // namespace gemm_sm80

template <class T, bool OnTensorCores>
void launch_portable_gmm(Gpu device, const GmmParams& params) {
  using namespace gemm_sm80;
  using Accumulator = std::conditional_t<OnTensorCores, MmaAccumulator<T>, SimtAccumulator>;
  const Grid grid{TileCursor<kTile>::blocks(device, params, kBlocksPerSm), kThreads, kStages * kStageBytes};
  const bool aligned =
      is_16_byte_aligned(params.a, params.dtype) && is_16_byte_aligned(params.b, params.dtype);
  launch_grid(
      device, grid,
      aligned ? kernel_for_layout<Accumulator, true>(params) : kernel_for_layout<Accumulator, false>(params),
      params);
}

}  // namespace backreel::detail::gpu
