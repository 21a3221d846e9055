// The direct kernel for all but small problems.
#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/closest.cuh"
#include "cuda/nearest/distances.cuh"
#include "cuda/nearest/fallback.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/plan.h"
#include "cuda/primitives/ptx.cuh"

namespace backreel::detail::gpu::search {
namespace {

// A block takes kTile queries past kTile points at a time, and a thread holds the sums of
// kShare x kShare pairs, so that each value read from shared memory serves kShare of them.
constexpr int kTile = kDirectTile;
constexpr int kShare = 4;
constexpr int kSide = kTile / kShare;
constexpr int kDepth = 8;
constexpr int kBlocksPerMultiprocessor = 2;
static_assert(kSide * kSide == kBlockThreads);

__device__ int own_query(int q) { return static_cast<int>(threadIdx.x / kSide) + (q * kSide); }
__device__ int own_point(int p) { return static_cast<int>(threadIdx.x % kSide) + (p * kSide); }

// kDepth features of kTile rows, widened. The padding spreads a row's features over the banks.
using Panel = double[kDepth][kTile + 2];

// A thread's part of a panel, on its way there. Zeros stand in for what is out of range, and leave a sum as
// it is.
template <class T>
struct PanelPart {
  static constexpr int kRows = kDepth * kTile / kBlockThreads;
  T values[kRows];

  __device__ static int row(int i) { return static_cast<int>((threadIdx.x + (i * kBlockThreads)) / kDepth); }

  // `source_row` gives -1 for a row that is out of range.
  template <class SourceRow>
  __device__ void load(const void* data, int64_t first_feature, int64_t features,
                       const SourceRow& source_row) {
    const int64_t feature = first_feature + (threadIdx.x % kDepth);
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
    for (int i = 0; i < kRows; ++i) panel[threadIdx.x % kDepth][row(i)] = convert<double>(values[i]);
  }
};

struct QueryTile {
  int64_t queries[kTile];  // Ascending, then -1.
  Range candidates[kTile];
};

// When a tile is done, so many adjacent lanes share each query.
constexpr int kClosingLanes = kBlockThreads / kTile;
__device__ int closing_query() { return static_cast<int>(threadIdx.x / kClosingLanes); }
__device__ int closing_lane() { return static_cast<int>(threadIdx.x % kClosingLanes); }

// The best of all that the block's threads hold for the closing query.
__device__ Closest gather_closest(const Closest (&own)[kShare]) {
  __shared__ double distances[kTile][kSide + kClosingLanes];
  __shared__ int64_t rows[kTile][kSide + kClosingLanes];
#pragma unroll
  for (int q = 0; q < kShare; ++q) {
    distances[own_query(q)][own_point(0)] = own[q].distance;
    rows[own_query(q)][own_point(0)] = own[q].row;
  }
  __syncthreads();
  Closest closest;
#pragma unroll
  for (int i = 0; i < kSide; i += kClosingLanes) {
    closest.offer(distances[closing_query()][i + closing_lane()], rows[closing_query()][i + closing_lane()]);
  }
  return closest_among(closest, kClosingLanes);
}

// The best of `points` for the closing query.
template <class T>
__device__ Closest search_tile(const NearestParams& params, const QueryTile& tile, Range points) {
  __shared__ Panel x, y;
  Closest closest[kShare];
  PanelPart<T> next_x, next_y;
  const auto load_next = [&](int64_t first_point, int64_t first_feature) {
    next_x.load(params.x, first_feature, params.features, [&](int row) { return tile.queries[row]; });
    next_y.load(params.y, first_feature, params.features,
                [&](int row) { return first_point + row < points.end ? first_point + row : -1; });
  };
  load_next(points.begin, 0);
  for (int64_t first_point = points.begin; first_point < points.end; first_point += kTile) {
    double sums[kShare][kShare] = {};
    for (int64_t done = 0; done < params.features; done += kDepth) {
      __syncthreads();
      next_x.store(x);
      next_y.store(y);
      __syncthreads();
      const bool is_last = done + kDepth >= params.features;
      load_next(is_last ? first_point + kTile : first_point, is_last ? 0 : done + kDepth);
#pragma unroll
      for (int f = 0; f < kDepth; ++f) {
#pragma unroll
        for (int pair = 0; pair < kShare * kShare; ++pair) {
          const int q = pair / kShare;
          const int p = pair % kShare;
          sums[q][p] += squared_difference(x[f][own_query(q)], y[f][own_point(p)]);
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kShare; ++q) {
      const Range allowed = tile.candidates[own_query(q)];
#pragma unroll
      for (int p = 0; p < kShare; ++p) {
        const int64_t point = first_point + own_point(p);
        if (point >= allowed.begin && point < allowed.end) closest[q].offer(sums[q][p], point);
      }
    }
  }
  return gather_closest(closest);
}

// Where tiles of queries are few, several blocks each take a piece of a tile's points.
struct Split {
  int most_pieces;     // Of all tiles together.
  Closest* results;    // [most_pieces, kTile]
  unsigned* arrivals;  // For each tile.

  __host__ __device__ int pieces_per_tile(int64_t tiles, int64_t points) const {
    const int64_t fit = tiles < most_pieces ? most_pieces / static_cast<int>(tiles) : 1;
    const int64_t useful = divide_up(points, kTile);
    return static_cast<int>(fit < useful ? fit : useful);
  }
};

// Leaves a piece's result in `results`. The last of the team to do so gets true, and the best of all.
__device__ bool join_pieces(Closest* results, int piece, int team, unsigned* arrivals, Closest& closest) {
  if (closing_lane() == 0) results[(piece * kTile) + closing_query()] = closest;
  __syncthreads();
  if (__syncthreads_or(threadIdx.x == 0 && ptx::arrive_is_last(arrivals, team)) == 0) return false;
  constexpr int kAtOnce = 4;
  for (int first = closing_lane(); first < team; first += kAtOnce * kClosingLanes) {
    Closest others[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Closest& other = results[(min(first + (i * kClosingLanes), team - 1) * kTile) + closing_query()];
      others[i] = {__ldcg(&other.distance), __ldcg(&other.row)};
    }
#pragma unroll
    for (const Closest& other : others) closest.offer(other.distance, other.row);
  }
  closest = closest_among(closest, kClosingLanes);
  return true;
}

// Searches for the leftovers, or for all queries if there is no such list.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    nearest_by_tile(const NearestParams params, const Leftovers leftovers, const Split split) {
  __shared__ QueryTile tile;
  ptx::pdl_wait();
  const bool takes_all = leftovers.tile_count == nullptr;
  if (takes_all) {
    check_ids(params.batch_x);
    check_ids(params.batch_y);
  }
  const auto tiles =
      static_cast<unsigned>(takes_all ? divide_up(params.batch_x.rows, kTile) : *leftovers.tile_count);
  if (tiles == 0) return;
  const unsigned pieces = split.pieces_per_tile(tiles, params.batch_y.rows);

  for (unsigned item = blockIdx.x; item < tiles * pieces; item += gridDim.x) {
    const int64_t tile_index = item % tiles;
    const int piece = item / tiles;
    __syncthreads();
    const int count =
        takes_all ? static_cast<int>(Range{0, kTile}.clamp(params.batch_x.rows - (tile_index * kTile)))
                  : list_leftovers(leftovers, tile_index, params.batch_x.rows, tile.queries);
    __syncthreads();
    if (const int i = threadIdx.x; i < kTile) {
      if (takes_all || i >= count) tile.queries[i] = i < count ? (tile_index * kTile) + i : -1;
      tile.candidates[i] = i < count ? find_candidates(params, tile.queries[i], !takes_all) : Range{0, 0};
    }
    __syncthreads();

    // Ids are sorted, so these cover the candidates of every query between.
    const Range points{tile.candidates[0].begin, tile.candidates[count - 1].end};
    const auto steps = static_cast<unsigned>(points.size() > 0 ? divide_up(points.size(), kTile) : 1);
    const unsigned piece_steps = (steps + pieces - 1) / pieces;
    const int team = (steps + piece_steps - 1) / piece_steps;
    if (piece >= team) continue;
    const int64_t piece_points = int64_t{piece_steps} * kTile;
    const int64_t first_point = points.begin + (piece * piece_points);

    Closest closest = search_tile<T>(params, tile, {first_point, points.clamp(first_point + piece_points)});
    const bool is_final = team == 1 || join_pieces(split.results + (tile_index * pieces * kTile), piece, team,
                                                   split.arrivals + tile_index, closest);
    if (is_final && closing_lane() == 0 && closing_query() < count) {
      params.answer(tile.queries[closing_query()], closest);
    }
  }
}

void launch_tiles(Gpu device, const NearestParams& params, const Leftovers& leftovers) {
  const GpuRuntime& runtime = GpuRuntime::of(device);
  const int resident_blocks = kBlocksPerMultiprocessor * runtime.traits().multiprocessors;
  const int most_pieces = std::min(2 * resident_blocks, kArrivalCounters);
  const Scratch<Closest> results(device, int64_t{most_pieces} * kTile);
  const Split split{most_pieces, results.data(), runtime.arrival_counters()};
  const int64_t tiles = divide_up(params.batch_x.rows, kTile);
  Grid grid{.blocks = tiles * split.pieces_per_tile(tiles, params.batch_y.rows)};
  if (leftovers.tile_count != nullptr) {
    // Their number is known only on the device, and is most often zero.
    grid = {.blocks = std::min<int64_t>(grid.blocks, resident_blocks), .pdl = true};
  }
  visit_float(params.dtype,
              [&]<class T>() { launch_grid(device, grid, nearest_by_tile<T>, params, leftovers, split); });
}

}  // namespace

void launch_tiled_nearest(Gpu device, const NearestParams& params) { launch_tiles(device, params, {}); }

void launch_leftover_search(Gpu device, const NearestParams& params, const Leftovers& leftovers) {
  launch_tiles(device, params, leftovers);
}

}  // namespace backreel::detail::gpu::search
