#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/topk/indexer_launchers.h"

// A block takes a tile of 16 queries and 64 keys, and a thread one query and four keys. It forms their dot
// products four heads at a time, from slabs of features in shared memory. Features and heads are summed in
// order, so a score does not depend on its place in a tile.
namespace backreel::detail::gpu {
namespace {

constexpr int kSide = 16;  // Of the square of threads, and the queries of a tile.
constexpr int kEach = 4;   // A thread's keys, and its heads at a time.
constexpr int kRows = kSide * kEach;
constexpr int kDepth = 32;

// The extra column avoids bank conflicts.
template <class T>
using Slab = Wide<T>[kDepth][kRows + 1];

// row_at(i) is the address of row i, or null. Zeros stand for missing rows and features.
template <class T, class RowAt>
__device__ void load_slab(Slab<T>& slab, int64_t first_feature, int64_t width, const RowAt& row_at) {
  const int feature = threadIdx.x % kDepth;
  for (int i = threadIdx.x / kDepth; i < kRows; i += kSide * kSide / kDepth) {
    const T* row = row_at(i);
    const bool exists = row != nullptr && first_feature + feature < width;
    slab[feature][i] = exists ? widen(row[first_feature + feature]) : 0;
  }
}

template <class T>
__device__ void score_tile(const IndexerParams& params, int64_t batch, int64_t first_query,
                           int64_t first_key) {
  using W = Wide<T>;
  __shared__ Slab<T> q_slab, k_slab;
  const int own_query = threadIdx.x / kSide;
  const int own_key = threadIdx.x % kSide;  // The others follow kSide apart.
  const bool has_query = first_query + own_query < params.queries;
  const int64_t row = (batch * params.queries) + first_query + own_query;
  const Range window = has_query ? params.window(row) : Range{0, 0};
  if (!__syncthreads_or(window.clamp(first_key) < window.clamp(first_key + kRows))) return;

  W scores[kEach] = {};
  for (int64_t first_head = 0; first_head < params.heads; first_head += kEach) {
    W dots[kEach][kEach] = {};
    for (int64_t feature = 0; feature < params.width; feature += kDepth) {
      load_slab<T>(q_slab, feature, params.width, [&](int i) {
        const int64_t query = first_query + (i / kEach);
        const int64_t head = first_head + (i % kEach);
        return query < params.queries && head < params.heads ? params.q.at<T>(batch, query, head) : nullptr;
      });
      load_slab<T>(k_slab, feature, params.width, [&](int i) {
        return first_key + i < params.keys ? params.k.at<T>(batch, first_key + i, 0) : nullptr;
      });
      __syncthreads();
#pragma unroll 4
      for (int i = 0; i < kDepth; ++i) {
        for (int head = 0; head < kEach; ++head) {
          for (int key = 0; key < kEach; ++key) {
            dots[head][key] = fma(q_slab[i][(own_query * kEach) + head], k_slab[i][own_key + (key * kSide)],
                                  dots[head][key]);
          }
        }
      }
      __syncthreads();
    }
    for (int head = 0; head < kEach; ++head) {
      if (!has_query || first_head + head >= params.heads) continue;
      const W weight = static_cast<const W*>(params.weights)[(row * params.heads) + first_head + head];
      for (int key = 0; key < kEach; ++key) {
        scores[key] = fma(weight, dots[head][key] <= 0 ? W{0} : dots[head][key], scores[key]);
      }
    }
  }
  for (int key = 0; key < kEach; ++key) {
    const int64_t position = first_key + own_key + (key * kSide);
    if (window.contains(position)) {
      static_cast<W*>(params.scores)[(row * params.scores_stride) + position] = scores[key];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kSide* kSide)
    indexer_plain(const __grid_constant__ IndexerParams params, int64_t query_tiles, int64_t key_tiles) {
  for (int64_t tile = blockIdx.x; tile < params.batch * query_tiles * key_tiles; tile += gridDim.x) {
    const int64_t strip = tile / key_tiles;
    score_tile<T>(params, strip / query_tiles, strip % query_tiles * kSide, tile % key_tiles * kRows);
  }
}

}  // namespace

void launch_plain_indexer(Gpu device, const IndexerParams& params) {
  const int64_t query_tiles = divide_up(params.queries, kSide);
  const int64_t key_tiles = divide_up(params.keys, kRows);
  const Grid grid{.blocks = std::min(params.batch * query_tiles * key_tiles, kMaxBlocks),
                  .threads = kSide * kSide};
  visit_float(params.dtype, [&]<class T>() {
    launch_grid(device, grid, indexer_plain<T>, params, query_tiles, key_tiles);
  });
}

}  // namespace backreel::detail::gpu
