#include "choice.h"
#include "launchers.h"
#include "portable_sums.cuh"
#include "runs.cuh"
#include "square_tiles.cuh"
#include "visit_dtype.h"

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
__device__ void store(const Sums& sums, const GmmKernel& kernel, const Product& tile, std::byte* shared) {
  static_assert(sizeof(Staged<Out>) * (kThreads / kWarpThreads) <= kStages * kStageBytes);
  Staged<Out>& staged = reinterpret_cast<Staged<Out>*>(shared)[warp_index()];
  sums.template write_to<Ring>(staged);
  __syncwarp();

  Out* out =
      static_cast<Out*>(kernel.out) + tile.out_offset + (warp_first_row() * kernel.n) + warp_first_column();
  const auto rows = static_cast<int>(std::min<int64_t>(tile.m - warp_first_row(), kWarpTile));
  const auto columns = static_cast<int>(std::min<int64_t>(tile.n - warp_first_column(), kWarpTile));
  const auto copy_as = [&]<class Cell>() {
    constexpr int kPerRow = kWarpTile / Cell::kCount;
#pragma unroll 4
    for (int i = lane_index(); i < rows * kPerRow; i += kWarpThreads) {
      const int row = i / kPerRow;
      const int column = i % kPerRow * Cell::kCount;
      if (column >= columns) continue;
      *reinterpret_cast<Cell*>(out + (row * kernel.n) + column) =
          *reinterpret_cast<Cell*>(&staged[row][column]);
    }
  };
  if (kernel.n % Pack<Out>::kCount == 0 && is_aligned(kernel.out)) {
    copy_as.template operator()<Pack<Out>>();
  } else {
    copy_as.template operator()<Pack<Out, 1>>();
  }
}

template <class Sums, bool AColumnMajor, bool BColumnMajor, bool Aligned>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    gmm_portable(const __grid_constant__ GmmKernel kernel) {
  using T = typename Sums::Element;
  using Operands = Ring<T, AColumnMajor, BColumnMajor, Aligned>;
  extern __shared__ __align__(128) std::byte shared[];
  TileCursor<kTile> cursor(kernel);
  Product tile;
  for (int64_t number = blockIdx.x; cursor.find(number, tile); number += gridDim.x) {
    const Sums sums = multiply<Sums>(Operands(kernel.a, kernel.b, tile, shared), tile.k);
    if (sizeof(T) == 4 || (AColumnMajor && kernel.out_dtype == f32)) {
      store<float, Operands>(sums, kernel, tile, shared);
    } else {
      store<T, Operands>(sums, kernel, tile, shared);
    }
    __syncthreads();  // Stores pass through the stages.
  }
}

template <class Sums, bool Aligned>
auto kernel_for_layout(const GmmKernel& kernel) {
  if (kernel.split == GmmKernel::Split::depth) return gmm_portable<Sums, true, false, Aligned>;
  return kernel.b.column_major ? gmm_portable<Sums, false, true, Aligned>
                               : gmm_portable<Sums, false, false, Aligned>;
}

template <class Sums>
void launch(Gpu device, const GmmKernel& kernel) {
  const Grid grid{TileCursor<kTile>::blocks(device, kernel, kBlocksPerMultiprocessor), kThreads,
                  kStages * kStageBytes};
  const bool aligned = has_aligned_lines(kernel.a, kernel.dtype) && has_aligned_lines(kernel.b, kernel.dtype);
  launch_grid(device, grid,
              aligned ? kernel_for_layout<Sums, true>(kernel) : kernel_for_layout<Sums, false>(kernel),
              kernel);
}

}  // namespace
}  // namespace portable

void launch_portable_gmm(Gpu device, const GmmKernel& kernel) {
  using namespace portable;
  if (kernel.dtype == f32 && !kernel.allow_tf32) return launch<F32Sums>(device, kernel);
  visit_among<BFloat16, Half, float>(kernel.dtype,
                                     [&]<class T>() { launch<TensorCoreSums<T>>(device, kernel); });
}

}  // namespace backreel::detail::gpu
