#include "core/kernels/visit_dtype.h"
#include "cuda/gemm/choice.h"
#include "cuda/gemm/launchers.h"
#include "cuda/gemm/promotion.cuh"
#include "cuda/gemm/sm80/accumulator.cuh"
#include "cuda/gemm/tile_cursor.cuh"

// Grouped matmul for sm_80 and later, in every type but f64. A block of four warps takes a 128x128 tile, a
// quarter each, and walks its depth through a ring of shared-memory stages.
namespace backreel::detail::gpu {
namespace portable {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;

template <class Sums, class Ring>
__device__ Sums multiply(Ring ring, int64_t depth) {
  Sums sums;
  if (depth == 0) return sums;
  sum_in_runs<Sums::kLongestRun>(depth, sums.values, [&](int run) {
    sums = {};
    ring.start(run);
    sums.add_steps(ring);
    __syncthreads();  // The stages are free for another use.
  });
  return sums;
}

// By way of shared memory, which turns each lane's scattered sums into whole rows.
template <class Out, class Ring, class Sums>
__device__ void store(const Sums& sums, const GmmParams& params, const Product& tile, std::byte* shared) {
  static_assert(sizeof(Staged<Out>) * (kThreads / kWarpThreads) <= kStages * kStageBytes);
  Staged<Out>& staged = reinterpret_cast<Staged<Out>*>(shared)[warp_index()];
  sums.template write_to<Ring>(staged);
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

template <class Sums, bool AColumnMajor, bool BColumnMajor, bool Aligned>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    gmm_portable(const __grid_constant__ GmmParams params) {
  using T = typename Sums::Element;
  using Operands = Ring<T, AColumnMajor, BColumnMajor, Aligned>;
  extern __shared__ __align__(128) std::byte shared[];
  TileCursor<kTile> cursor(params);
  Product tile;
  for (int64_t number = blockIdx.x; cursor.find(number, tile); number += gridDim.x) {
    const Sums sums = multiply<Sums>(Operands(params.a, params.b, tile, shared), tile.k);
    if (sizeof(T) == 4 || (AColumnMajor && params.out_dtype == f32)) {
      store<float, Operands>(sums, params, tile, shared);
    } else {
      store<T, Operands>(sums, params, tile, shared);
    }
    __syncthreads();  // Stores pass through the stages.
  }
}

template <class Sums, bool Aligned>
auto kernel_for_layout(const GmmParams& params) {
  if (params.split == GmmParams::Split::depth) return gmm_portable<Sums, true, false, Aligned>;
  return params.b.column_major ? gmm_portable<Sums, false, true, Aligned>
                               : gmm_portable<Sums, false, false, Aligned>;
}

template <class Sums>
void launch(Gpu device, const GmmParams& params) {
  const Grid grid{TileCursor<kTile>::blocks(device, params, kBlocksPerMultiprocessor), kThreads,
                  kStages * kStageBytes};
  const bool aligned = has_aligned_lines(params.a, params.dtype) && has_aligned_lines(params.b, params.dtype);
  launch_grid(device, grid,
              aligned ? kernel_for_layout<Sums, true>(params) : kernel_for_layout<Sums, false>(params),
              params);
}

}  // namespace
}  // namespace portable

void launch_portable_gmm(Gpu device, const GmmParams& params) {
  using namespace portable;
  if (params.dtype == f32 && !params.allow_tf32) return launch<F32Sums>(device, params);
  visit_among<BFloat16, Half, float>(params.dtype,
                                     [&]<class T>() { launch<TensorCoreSums<T>>(device, params); });
}

}  // namespace backreel::detail::gpu
