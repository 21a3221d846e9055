#pragma once

#include "cuda/nearest/fallback/interval.h"
#include "cuda/nearest/lists_plan.h"
#include "cuda/nearest/rows.cuh"
#include "cuda/runtime/grid.h"

// The second filter's GEMM, on the f64 tensor cores and from the stored rows. A warp takes 16 points, which
// come straight from global memory, and all 32 queries, which are staged in shared memory. A lane holds a
// chunk of each stage's features: their order does not matter, as long as queries and points agree on it.
namespace backreel::detail::gpu::nearest {

// In shared memory. The whole block calls these.
class Estimator {
 public:
  static constexpr int kQueries = TileLists::kQueries;
  static constexpr int kPoints = TileLists::kPoints;

  // The queries end with -1s.
  template <class T>
  __device__ void start(const NearestParams& params, const int64_t* queries) {
    constexpr int kLanes = kBlockThreads / kQueries;
    const int64_t query = queries[threadIdx.x / kLanes];
    const double norm = row_norm<kLanes>(Row<T>(params.x, query, params.features, query >= 0));
    if (threadIdx.x % kLanes == 0) norms_[threadIdx.x / kLanes] = Norm::of(norm);
  }

  // Calls take(first) for each tile of the rows, once interval() has its results.
  template <class T, class Take>
  __device__ __forceinline__ void for_each_tile(const NearestParams& params, const int64_t* queries,
                                                const int* rows, int count, const Take& take) {
    const int features = static_cast<int>(params.features);
    const bool stages_queries = threadIdx.x < kQueries * kRowLanes;
    Chunk<T> next_x, next_y[2];
    const auto load = [&](int first, int first_feature) {
      const auto chunk_of = [&](const void* matrix, int row) {
        return Row<T>(matrix, row, features, row >= 0)
            .load_chunk(first_feature + (lane_index() % kRowLanes * kChunkColumns));
      };
      if (stages_queries) next_x = chunk_of(params.x, static_cast<int>(queries[threadIdx.x / kRowLanes]));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        next_y[half] =
            chunk_of(params.y, first + own_point(half) < count ? rows[first + own_point(half)] : -1);
      }
    };

    load(0, 0);
    for (int first = 0; first < count; first += kPoints) {
      double products[kQueries / 8][4] = {};
      double squares[2] = {};
      __syncthreads();
      for (int done = 0; done < features; done += kStageFeatures) {
        Stage& stage = stages_[done / kStageFeatures % 2];
        if (stages_queries) {
#pragma unroll
          for (int pair = 0; pair < kChunkPairs; ++pair) stage[pair][threadIdx.x] = widen(next_x, pair);
        }
        Chunk<T> y[] = {next_y[0], next_y[1]};
        const bool is_last = done + kStageFeatures >= features;
        load(is_last ? first + kPoints : first, is_last ? 0 : done + kStageFeatures);
        __syncthreads();
        if (first + (warp_index() * kWarpPoints) < count) multiply(stage, y, products, squares);
      }
      __syncthreads();
      store_intervals(params, products, squares);
      __syncthreads();
      take(first);
    }
  }

  __device__ Interval interval(int query, int point) const { return intervals_[query][point]; }

 private:
  static constexpr int kRowLanes = 4;
  static constexpr int kWarpPoints = 16;
  static constexpr int kChunkPairs = kChunkColumns / 2;
  static constexpr int kStageFeatures = kRowLanes * kChunkColumns;
  static_assert(kPoints == kWarpPoints * kBlockThreads / kWarpThreads);
  using Stage = double2[kChunkPairs][kQueries * kRowLanes];

  __device__ static int own_point(int half) {
    return (warp_index() * kWarpPoints) + (8 * half) + (lane_index() / kRowLanes);
  }

  template <class T>
  __device__ static double2 widen(Chunk<T>& chunk, int pair) {
    return {convert<double>(chunk[2 * pair]), convert<double>(chunk[(2 * pair) + 1])};
  }

  template <class T>
  __device__ __forceinline__ static void multiply(const Stage& stage, Chunk<T> (&y)[2],
                                                  double (&products)[kQueries / 8][4], double (&squares)[2]) {
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; ++pair) {
      const double2 points[] = {widen(y[0], pair), widen(y[1], pair)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        squares[half] =
            fma(points[half].x, points[half].x, fma(points[half].y, points[half].y, squares[half]));
      }
#pragma unroll
      for (int n = 0; n < kQueries / 8; ++n) {
        ptx::mma_sync_f64(products[n], points[0], points[1], stage[pair][(n * kWarpThreads) + lane_index()]);
      }
    }
  }

  __device__ __forceinline__ void store_intervals(const NearestParams& params,
                                                  const double (&products)[kQueries / 8][4],
                                                  const double (&squares)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Norm norm =
          Norm::of(sqrt(warp_reduce<kRowLanes>(squares[half], [](double a, double b) { return a + b; })));
#pragma unroll
      for (int i = 0; i < kQueries / kRowLanes; ++i) {
        const int query = (i / 2 * 8) + (lane_index() % kRowLanes * 2) + (i % 2);
        intervals_[query][own_point(half)] =
            interval_around(params.metric, products[i / 2][(2 * half) + (i % 2)], norms_[query], norm,
                            static_cast<int>(params.features));
      }
    }
  }

  Norm norms_[kQueries];
  union {
    Stage stages_[2];
    Interval intervals_[kQueries][kPoints + 2];  // Two more avoid bank conflicts.
  };
};

}  // namespace backreel::detail::gpu::nearest
