#include <utility>

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/gemm/launchers.h"
#include "cuda/gemm/tile_cursor.cuh"

// The plain grouped matmul, for every type and layout. A block takes a 64x64 tile, and a thread 4x4 of it.
namespace backreel::detail::gpu {
namespace {

constexpr int kTile = 64;
constexpr int kThreadTile = 4;
constexpr int kSide = kTile / kThreadTile;
constexpr int kTileK = 16;
// Accumulators are promoted, since one long chain in f32 stops growing after 2^24 like terms.
constexpr int kPromotionInterval = 1024;
constexpr int kBlocksPerSm = 2;
static_assert(kSide * kSide == kBlockThreads);

// kTileK steps of kTile rows of a, or columns of b, widened. Zeros stand in for what is out of range.
template <class T>
struct Panel {
  Wide<T> by_k[kTileK][kTile + 1];

  __device__ void load(const T* corner, int64_t stride, bool k_major, int64_t mn, int64_t k) {
#pragma unroll
    for (int done = 0; done < kTileK * kTile; done += kBlockThreads) {
      const int i = done + threadIdx.x;
      const int k_index = k_major ? i % kTileK : i / kTile;
      const int mn_index = k_major ? i / kTileK : i % kTile;
      const int64_t offset = k_major ? (mn_index * stride) + k_index : (k_index * stride) + mn_index;
      by_k[k_index][mn_index] = k_index < k && mn_index < mn ? widen(corner[offset]) : 0;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    gmm_plain(const __grid_constant__ GmmParams params) {
  __shared__ Panel<T> left, right;
  const Matrices& a = params.a;
  const Matrices& b = params.b;
  const int own_row = threadIdx.x / kSide;
  const int own_column = threadIdx.x % kSide;

  TileCursor<kTile> cursor(params);
  GemmProblem tile;
  for (int64_t index = blockIdx.x; cursor.find(index, tile); index += gridDim.x) {
    Wide<T> accumulator[kThreadTile * kThreadTile] = {};
    Wide<T> promoted[kThreadTile * kThreadTile] = {};
    for (int64_t done = 0; done < tile.k; done += kTileK) {
      if (done % kPromotionInterval == 0) {
#pragma unroll
        for (int i = 0; i < kThreadTile * kThreadTile; ++i) promoted[i] += std::exchange(accumulator[i], 0);
      }
      __syncthreads();
      left.load(static_cast<const T*>(a.data) + tile.a_offset + a.offset(0, done), a.leading_stride,
                !a.column_major, tile.m, tile.k - done);
      right.load(static_cast<const T*>(b.data) + tile.b_offset + b.offset(done, 0), b.leading_stride,
                 b.column_major, tile.n, tile.k - done);
      __syncthreads();
#pragma unroll
      for (int step = 0; step < kTileK; ++step) {
#pragma unroll
        for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
          accumulator[i] = fma(left.by_k[step][own_row + (i / kThreadTile * kSide)],
                               right.by_k[step][own_column + (i % kThreadTile * kSide)], accumulator[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
      const int row = own_row + (i / kThreadTile * kSide);
      const int column = own_column + (i % kThreadTile * kSide);
      if (row >= tile.m || column >= tile.n) continue;
      const int64_t offset = tile.out_offset + (row * params.n) + column;
      const Wide<T> total = promoted[i] + accumulator[i];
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
  const int64_t blocks = TileCursor<kTile>::blocks(device, params, kBlocksPerSm);
  visit_float(params.dtype, [&]<class T>() { launch_grid(device, {blocks}, gmm_plain<T>, params); });
}

}  // namespace backreel::detail::gpu
