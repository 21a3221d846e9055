#include <utility>

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/gemm/launchers.h"
#include "cuda/gemm/tile_cursor.cuh"

// The plain grouped matmul, for every type and layout. A thread sums kShare x kShare outputs of a tile.
namespace backreel::detail::gpu {
namespace {

constexpr int kTile = 64;
constexpr int kShare = 4;
constexpr int kSide = kTile / kShare;
constexpr int kDepth = 16;
// A sum is taken in runs, since one long chain in f32 stops growing after 2^24 like terms.
constexpr int kLongestRun = 1024;
constexpr int kBlocksPerMultiprocessor = 2;
static_assert(kSide * kSide == kBlockThreads);

// kDepth steps of kTile rows of a, or columns of b, widened. Zeros stand in for what is out of range.
template <class T>
struct Panel {
  Wide<T> by_depth[kDepth][kTile + 1];

  __device__ void load(const T* corner, int64_t stride, bool depth_is_adjacent, int64_t side, int64_t depth) {
#pragma unroll
    for (int done = 0; done < kDepth * kTile; done += kBlockThreads) {
      const int i = done + threadIdx.x;
      const int along = depth_is_adjacent ? i % kDepth : i / kTile;
      const int across = depth_is_adjacent ? i / kDepth : i % kTile;
      const int64_t offset = depth_is_adjacent ? (across * stride) + along : (along * stride) + across;
      by_depth[along][across] = along < depth && across < side ? widen(corner[offset]) : 0;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    gmm_plain(const __grid_constant__ GmmParams params) {
  __shared__ Panel<T> left, right;
  const Matrices& a = params.a;
  const Matrices& b = params.b;
  const int own_row = threadIdx.x / kSide;
  const int own_column = threadIdx.x % kSide;

  TileCursor<kTile> cursor(params);
  Product tile;
  for (int64_t number = blockIdx.x; cursor.find(number, tile); number += gridDim.x) {
    Wide<T> sums[kShare * kShare] = {};
    Wide<T> earlier_runs[kShare * kShare] = {};
    for (int64_t done = 0; done < tile.k; done += kDepth) {
      if (done % kLongestRun == 0) {
#pragma unroll
        for (int i = 0; i < kShare * kShare; ++i) earlier_runs[i] += std::exchange(sums[i], 0);
      }
      __syncthreads();
      left.load(static_cast<const T*>(a.data) + tile.a_offset + a.offset(0, done), a.leading_stride,
                !a.column_major, tile.m, tile.k - done);
      right.load(static_cast<const T*>(b.data) + tile.b_offset + b.offset(done, 0), b.leading_stride,
                 b.column_major, tile.n, tile.k - done);
      __syncthreads();
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
#pragma unroll
        for (int i = 0; i < kShare * kShare; ++i) {
          sums[i] = fma(left.by_depth[step][own_row + (i / kShare * kSide)],
                        right.by_depth[step][own_column + (i % kShare * kSide)], sums[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kShare * kShare; ++i) {
      const int row = own_row + (i / kShare * kSide);
      const int column = own_column + (i % kShare * kSide);
      if (row >= tile.m || column >= tile.n) continue;
      const int64_t offset = tile.out_offset + (row * params.n) + column;
      const Wide<T> total = earlier_runs[i] + sums[i];
      if (params.out_dtype == params.dtype) {
        static_cast<T*>(params.out)[offset] = convert<T>(total);
      } else {
        static_cast<Wide<T>*>(params.out)[offset] = total;
      }
    }
  }
}

}  // namespace

void launch_plain_gmm(Gpu device, const GmmParams& params) {
  const int64_t blocks = TileCursor<kTile>::blocks(device, params, kBlocksPerMultiprocessor);
  visit_float(params.dtype, [&]<class T>() { launch_grid(device, {blocks}, gmm_plain<T>, params); });
}

}  // namespace backreel::detail::gpu
