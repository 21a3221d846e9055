#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/distances.cuh"
#include "cuda/nearest/fallback.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/primitives/ptx.cuh"

// The direct kernel for all but small problems, and step 5 of a filtered search, the fallback. It is tiled
// like a GEMM, in f64. A block takes a tile of 64 queries and one split of their points, 64 at a time. Each
// thread accumulates 4 x 4 distances, so a value read from shared memory serves four.
namespace backreel::detail::gpu::nearest {
namespace {

constexpr int kTile = Fallback::kTileQueries;
constexpr int kThreadTile = 4;
constexpr int kSide = kTile / kThreadTile;  // Threads along each side of a tile.
constexpr int kTileK = 8;
constexpr int kBlocksPerSm = 2;
static_assert(kSide * kSide == kBlockThreads);

__device__ int thread_query(int q) { return static_cast<int>(threadIdx.x / kSide) + (q * kSide); }
__device__ int thread_point(int p) { return static_cast<int>(threadIdx.x % kSide) + (p * kSide); }

// kTileK features of kTile rows, as f64. The padding avoids bank conflicts.
using Panel = double[kTileK][kTile + 2];

// A thread's part of the next panel, prefetched into registers. Zeros pad it, and change no distance.
template <class T>
struct PanelFragment {
  static constexpr int kRows = kTileK * kTile / kBlockThreads;
  T values[kRows];

  __device__ static int row(int i) { return static_cast<int>((threadIdx.x + (i * kBlockThreads)) / kTileK); }

  // `source_row` gives -1 for a row that is out of range.
  template <class SourceRow>
  __device__ void load(const void* data, int64_t first_feature, int64_t features,
                       const SourceRow& source_row) {
    const int64_t feature = first_feature + (threadIdx.x % kTileK);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t source = source_row(row(i));
      values[i] = source >= 0 && feature < features
                      ? static_cast<const T*>(data)[(source * features) + feature]
                      : T{};
    }
  }

  __device__ void store(Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) panel[threadIdx.x % kTileK][row(i)] = convert<double>(values[i]);
  }
};

struct QueryTile {
  int64_t queries[kTile];  // Ascending, then -1.
  Range candidates[kTile];
};

// In the final reduction, this many adjacent lanes share each query.
constexpr int kReduceLanes = kBlockThreads / kTile;
__device__ int reduce_query() { return static_cast<int>(threadIdx.x / kReduceLanes); }
__device__ int reduce_lane() { return static_cast<int>(threadIdx.x % kReduceLanes); }

// Reduces the results of the block's threads for reduce_query().
__device__ Neighbour block_closest(const Neighbour (&own)[kThreadTile]) {
  __shared__ double distances[kTile][kSide + kReduceLanes];
  __shared__ int64_t rows[kTile][kSide + kReduceLanes];
#pragma unroll
  for (int q = 0; q < kThreadTile; ++q) {
    distances[thread_query(q)][thread_point(0)] = own[q].distance;
    rows[thread_query(q)][thread_point(0)] = own[q].row;
  }
  __syncthreads();
  Neighbour closest;
#pragma unroll
  for (int i = 0; i < kSide; i += kReduceLanes) {
    closest.offer(distances[reduce_query()][i + reduce_lane()], rows[reduce_query()][i + reduce_lane()]);
  }
  return warp_closest(closest, kReduceLanes);
}

// The closest of `points` to reduce_query().
template <class T>
__device__ Neighbour search_tile(const NearestParams& params, const QueryTile& tile, Range points) {
  __shared__ Panel x, y;
  Neighbour closest[kThreadTile];
  PanelFragment<T> next_x, next_y;
  const auto load_next = [&](int64_t first_point, int64_t first_feature) {
    next_x.load(params.x, first_feature, params.features, [&](int row) { return tile.queries[row]; });
    next_y.load(params.y, first_feature, params.features,
                [&](int row) { return first_point + row < points.end ? first_point + row : -1; });
  };
  load_next(points.begin, 0);
  for (int64_t first_point = points.begin; first_point < points.end; first_point += kTile) {
    double accumulator[kThreadTile][kThreadTile] = {};
    for (int64_t done = 0; done < params.features; done += kTileK) {
      __syncthreads();
      next_x.store(x);
      next_y.store(y);
      __syncthreads();
      const bool is_last = done + kTileK >= params.features;
      load_next(is_last ? first_point + kTile : first_point, is_last ? 0 : done + kTileK);
#pragma unroll
      for (int f = 0; f < kTileK; ++f) {
#pragma unroll
        for (int pair = 0; pair < kThreadTile * kThreadTile; ++pair) {
          const int q = pair / kThreadTile;
          const int p = pair % kThreadTile;
          accumulator[q][p] += squared_difference(x[f][thread_query(q)], y[f][thread_point(p)]);
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kThreadTile; ++q) {
      const Range allowed = tile.candidates[thread_query(q)];
#pragma unroll
      for (int p = 0; p < kThreadTile; ++p) {
        const int64_t point = first_point + thread_point(p);
        if (point >= allowed.begin && point < allowed.end) closest[q].offer(accumulator[q][p], point);
      }
    }
  }
  return block_closest(closest);
}

// Where tiles of queries are few, each tile's points are split over several blocks.
struct SplitWorkspace {
  int max_splits;      // Of all tiles together.
  Neighbour* results;  // [max_splits, kTile]
  unsigned* arrivals;  // For each tile.

  __host__ __device__ int splits_per_tile(int64_t tiles, int64_t points) const {
    const int64_t fit = tiles < max_splits ? max_splits / static_cast<int>(tiles) : 1;
    const int64_t useful = divide_up(points, kTile);
    return static_cast<int>(fit < useful ? fit : useful);
  }
};

// Writes a split's result. The last block to arrive gets true, and the closest of all splits.
__device__ bool merge_splits(Neighbour* results, int split, int blocks, unsigned* arrivals,
                             Neighbour& closest) {
  if (reduce_lane() == 0) results[(split * kTile) + reduce_query()] = closest;
  __syncthreads();
  if (__syncthreads_or(threadIdx.x == 0 && ptx::arrive_is_last(arrivals, blocks)) == 0) return false;
  constexpr int kUnroll = 4;
  for (int first = reduce_lane(); first < blocks; first += kUnroll * kReduceLanes) {
    Neighbour others[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const Neighbour& other =
          results[(min(first + (i * kReduceLanes), blocks - 1) * kTile) + reduce_query()];
      others[i] = {__ldcg(&other.distance), __ldcg(&other.row)};
    }
#pragma unroll
    for (const Neighbour& other : others) closest.offer(other.distance, other.row);
  }
  closest = warp_closest(closest, kReduceLanes);
  return true;
}

// Searches for the fallback queries, or for all queries if there is no such list.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    nearest_by_tile(const NearestParams params, const Fallback fallback, const SplitWorkspace workspace) {
  __shared__ QueryTile tile;
  ptx::pdl_wait();
  const bool all_queries = fallback.tile_count == nullptr;
  if (all_queries) {
    check_ids(params.batch_x);
    check_ids(params.batch_y);
  }
  const auto tiles =
      static_cast<unsigned>(all_queries ? divide_up(params.batch_x.rows, kTile) : *fallback.tile_count);
  if (tiles == 0) return;
  const unsigned splits = workspace.splits_per_tile(tiles, params.batch_y.rows);

  for (unsigned item = blockIdx.x; item < tiles * splits; item += gridDim.x) {
    const int64_t tile_index = item % tiles;
    const int split = item / tiles;
    __syncthreads();
    const int count =
        all_queries ? static_cast<int>(Range{0, kTile}.clamp(params.batch_x.rows - (tile_index * kTile)))
                    : list_fallback_tile(fallback, tile_index, params.batch_x.rows, tile.queries);
    __syncthreads();
    if (const int i = threadIdx.x; i < kTile) {
      if (all_queries || i >= count) tile.queries[i] = i < count ? (tile_index * kTile) + i : -1;
      tile.candidates[i] = i < count ? find_candidates(params, tile.queries[i], !all_queries) : Range{0, 0};
    }
    __syncthreads();

    // Ids are sorted, so these cover the candidates of every query between.
    const Range points{tile.candidates[0].begin, tile.candidates[count - 1].end};
    const auto steps = static_cast<unsigned>(points.size() > 0 ? divide_up(points.size(), kTile) : 1);
    const unsigned split_steps = (steps + splits - 1) / splits;
    const int blocks = (steps + split_steps - 1) / split_steps;
    if (split >= blocks) continue;
    const int64_t split_points = int64_t{split_steps} * kTile;
    const int64_t first_point = points.begin + (split * split_points);

    Neighbour closest = search_tile<T>(params, tile, {first_point, points.clamp(first_point + split_points)});
    const bool is_final =
        blocks == 1 || merge_splits(workspace.results + (tile_index * splits * kTile), split, blocks,
                                    workspace.arrivals + tile_index, closest);
    if (is_final && reduce_lane() == 0 && reduce_query() < count) {
      params.answer(tile.queries[reduce_query()], 0, closest);
    }
  }
}

}  // namespace

void launch_tiled_nearest(Gpu device, const NearestParams& params, const Fallback& fallback) {
  const int resident_blocks = kBlocksPerSm * traits_of(device).multiprocessors;
  const int max_splits = std::min(2 * resident_blocks, kArrivalCounters);
  const Scratch<Neighbour> results(device, int64_t{max_splits} * kTile);
  const SplitWorkspace workspace{max_splits, results.data(), counters_of(device).arrivals};
  const int64_t tiles = divide_up(params.batch_x.rows, kTile);
  Grid grid{.blocks = tiles * workspace.splits_per_tile(tiles, params.batch_y.rows)};
  if (fallback.tile_count != nullptr) {
    // Their number is known only on the device, and is most often zero.
    grid = {.blocks = std::min<int64_t>(grid.blocks, resident_blocks), .pdl = true};
  }
  visit_float(params.dtype,
              [&]<class T>() { launch_grid(device, grid, nearest_by_tile<T>, params, fallback, workspace); });
}

}  // namespace backreel::detail::gpu::nearest
