#pragma once

#include "cuda/nearest/distances.cuh"
#include "cuda/runtime/grid.h"

// Every distance of a tile of queries from a tile of points, as a GEMM would go about it, in f64. Each
// thread accumulates 4 x 4 of them, so a value read from shared memory serves four.
namespace backreel::detail::gpu::nearest {

constexpr int kThreadTile = 4;

template <int Queries>
struct QueryTile {
  static constexpr int kQueries = Queries;
  static constexpr int kPointThreads = kBlockThreads * kThreadTile / Queries;
  static constexpr int kPoints = kPointThreads * kThreadTile;

  int64_t queries[Queries];  // Then -1.
  Range batches[Queries];

  __device__ static int thread_query(int q) {
    return static_cast<int>(threadIdx.x / kPointThreads) + (q * Queries / kThreadTile);
  }
  __device__ static int thread_point(int p) {
    return static_cast<int>(threadIdx.x % kPointThreads) + (p * kPointThreads);
  }
};

// Some features of a tile's queries, and then of its points. Zeros pad it, and change no distance.
template <class Tile>
struct Panel {
  static constexpr int kRows = Tile::kQueries + Tile::kPoints;
  static constexpr int kPacks = 4;
  static constexpr int kFeatures = kPacks * Pack<double>::kCount;
  using Sums = double[kThreadTile][kThreadTile];

  Pack<double> rows[kRows][kPacks + 1];  // One more avoids bank conflicts.

  __device__ double& at(int row, int feature) {
    return rows[row][feature / Pack<double>::kCount][feature % Pack<double>::kCount];
  }

  // Calls add(q, p, x, y) for each of the thread's pairs, in feature order.
  template <class Add>
  __device__ __forceinline__ void for_each_term(const Add& add) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      Pack<double> x[kThreadTile];
      Pack<double> y[kThreadTile];
#pragma unroll
      for (int i = 0; i < kThreadTile; ++i) {
        x[i] = rows[Tile::thread_query(i)][pack];
        y[i] = rows[Tile::kQueries + Tile::thread_point(i)][pack];
      }
#pragma unroll
      for (int f = 0; f < Pack<double>::kCount; ++f) {
#pragma unroll
        for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
          add(i / kThreadTile, i % kThreadTile, x[i / kThreadTile][f], y[i % kThreadTile][f]);
        }
      }
    }
  }
};

// Streams the panels of row_at(0) to row_at(count - 1) through shared memory, with the next one in registers.
// The whole block uses it.
template <class T, class Tile, class RowAt>
class PanelStream {
 public:
  using Shared = Panel<Tile>;

  __device__ PanelStream(const NearestParams& params, const Tile& tile, int64_t count, const RowAt& row_at,
                         Shared& panel)
      : params_(params), tile_(tile), count_(count), row_at_(row_at), panel_(panel) {
    load(0, 0);
  }

  // Calls use() for each panel of the next tile of points, which starts at `first`.
  template <class Use>
  __device__ __forceinline__ void for_each_panel(int64_t first, const Use& use) {
    for (int64_t done = 0; done < params_.features; done += Shared::kFeatures) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kLoads; ++i) panel_.at(own_row(i), own_feature()) = convert<double>(next_[i]);
      __syncthreads();
      const bool is_last = done + Shared::kFeatures >= params_.features;
      load(is_last ? first + Tile::kPoints : first, is_last ? 0 : done + Shared::kFeatures);
      use();
    }
  }

 private:
  static constexpr int kLoadRows = kBlockThreads / Shared::kFeatures;
  static constexpr int kLoads = Shared::kRows / kLoadRows;
  static_assert(Tile::kQueries % kLoadRows == 0 && Tile::kPoints % kLoadRows == 0);

  __device__ static int own_row(int i) {
    return static_cast<int>(threadIdx.x / Shared::kFeatures) + (i * kLoadRows);
  }
  __device__ static int own_feature() { return static_cast<int>(threadIdx.x % Shared::kFeatures); }

  __device__ __forceinline__ void load(int64_t first, int64_t first_feature) {
    const int64_t feature = first_feature + own_feature();
    const auto points = static_cast<int>(Range{0, Tile::kPoints}.clamp(count_ - first));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool is_query = i < Tile::kQueries / kLoadRows;
      const int point = own_row(i) - Tile::kQueries;
      const int64_t row = is_query ? tile_.queries[own_row(i)] : point < points ? row_at_(first + point) : -1;
      const T* matrix = static_cast<const T*>(is_query ? params_.x : params_.y) + feature;
      next_[i] = row >= 0 && feature < params_.features ? matrix[row * params_.features] : T{};
    }
  }

  const NearestParams& params_;
  const Tile& tile_;
  int64_t count_;
  RowAt row_at_;
  Shared& panel_;
  T next_[kLoads];
};

// Calls take(first, distances) for each tile of points, with the thread's exact distances.
template <class T, class Tile, class RowAt, class Take>
__device__ __forceinline__ void for_each_exact_tile(const NearestParams& params, MetricId metric,
                                                    const Tile& tile, int64_t count, const RowAt& row_at,
                                                    Panel<Tile>& panel, const Take& take) {
  using Shared = Panel<Tile>;
  PanelStream<T, Tile, RowAt> stream(params, tile, count, row_at, panel);
  for (int64_t first = 0; first < count; first += Tile::kPoints) {
    typename Shared::Sums sums = {};
    double square = 0;  // Of row threadIdx.x of the panel.
    stream.for_each_panel(first, [&] {
      if (metric == MetricId::euclidean) {
        return panel.for_each_term(
            [&](int q, int p, double x, double y) { sums[q][p] += squared_difference(x, y); });
      }
      panel.for_each_term([&](int q, int p, double x, double y) { sums[q][p] += __dmul_rn(x, y); });
      if (metric != MetricId::cosine || threadIdx.x >= Shared::kRows) return;
#pragma unroll
      for (int f = 0; f < Shared::kFeatures; ++f) {
        square += __dmul_rn(panel.at(threadIdx.x, f), panel.at(threadIdx.x, f));
      }
    });
    if (metric != MetricId::euclidean) {
      // The squares meet in the padding of the panel's rows.
      __syncthreads();
      if (threadIdx.x < Shared::kRows) panel.at(threadIdx.x, Shared::kFeatures) = square;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
        double& sum = sums[i / kThreadTile][i % kThreadTile];
        sum = distance_from_products(
            metric, sum, panel.at(Tile::thread_query(i / kThreadTile), Shared::kFeatures),
            panel.at(Tile::kQueries + Tile::thread_point(i % kThreadTile), Shared::kFeatures));
      }
    }
    take(first, sums);
  }
}

}  // namespace backreel::detail::gpu::nearest
