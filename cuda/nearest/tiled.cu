#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/plan.h"
#include "cuda/nearest/tile_lists.cuh"
#include "cuda/primitives/multiprocessors.h"

// The direct kernels for all but small problems. A block takes a tile of queries and one split of their
// points. For one neighbour the best so far stay in registers, and for several they go to lists.
namespace backreel::detail::gpu::nearest {
namespace {

constexpr int kTile = kDirectTile;
constexpr int kBlocksPerSm = 2;
using SquareTile = QueryTile<kTile>;
constexpr int kSide = SquareTile::kPointThreads;

// Called by the whole block. Returns the points of all the tile's queries.
template <class Tile>
__device__ Range load_queries(const NearestParams& params, int64_t first_query, Tile& tile) {
  const auto count = static_cast<int>(Range{0, Tile::kQueries}.clamp(params.batch_x.rows - first_query));
  if (const int i = threadIdx.x; i < Tile::kQueries) {
    tile.queries[i] = i < count ? first_query + i : -1;
    tile.batches[i] = i < count ? find_candidates(params, first_query + i) : Range{0, 0};
  }
  __syncthreads();
  // Ids are sorted, so these cover the batch of every query between.
  return {tile.batches[0].begin, tile.batches[count - 1].end};
}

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
    distances[SquareTile::thread_query(q)][SquareTile::thread_point(0)] = own[q].distance;
    rows[SquareTile::thread_query(q)][SquareTile::thread_point(0)] = own[q].row;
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
__device__ Neighbour search_tile(const NearestParams& params, const SquareTile& tile, Range points) {
  __shared__ Panel<SquareTile> panel;
  Neighbour closest[kThreadTile];
  const auto row_at = [&](int64_t i) { return points.begin + i; };
  for_each_exact_tile<T>(params, MetricId::euclidean, tile, points.size(), row_at, panel,
                         [&](int64_t first, const auto& distances) {
#pragma unroll
                           for (int q = 0; q < kThreadTile; ++q) {
                             const Range allowed = tile.batches[SquareTile::thread_query(q)];
#pragma unroll
                             for (int p = 0; p < kThreadTile; ++p) {
                               const int64_t row = row_at(first + SquareTile::thread_point(p));
                               if (allowed.contains(row)) closest[q].offer(distances[q][p], row);
                             }
                           }
                         });
  return block_closest(closest);
}

// Where tiles of queries are few, each tile's points are split over several blocks.
struct SplitWorkspace {
  int splits;
  Neighbour* results;  // [tiles, splits, kTile]
  unsigned* arrivals;  // For each tile.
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

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    nearest_by_tile(const NearestParams params, const SplitWorkspace workspace) {
  __shared__ SquareTile tile;
  check_ids(params.batch_x);
  check_ids(params.batch_y);
  const unsigned tiles = gridDim.x / workspace.splits;
  const int64_t tile_index = blockIdx.x % tiles;
  const int split = blockIdx.x / tiles;
  const Range points = load_queries(params, tile_index * kTile, tile);
  const auto steps = static_cast<unsigned>(points.size() > 0 ? divide_up(points.size(), kTile) : 1);
  const unsigned split_steps = (steps + workspace.splits - 1) / workspace.splits;
  const int blocks = (steps + split_steps - 1) / split_steps;
  if (split >= blocks) return;
  const int64_t split_points = int64_t{split_steps} * kTile;
  const int64_t first_point = points.begin + (split * split_points);

  Neighbour closest = search_tile<T>(params, tile, {first_point, points.clamp(first_point + split_points)});
  const bool is_final =
      blocks == 1 || merge_splits(workspace.results + (tile_index * workspace.splits * kTile), split, blocks,
                                  workspace.arrivals + tile_index, closest);
  const int64_t query = tile.queries[reduce_query()];
  if (is_final && reduce_lane() == 0 && query >= 0) params.answer(query, 0, closest);
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    neighbours_by_tile(const __grid_constant__ NearestParams params, const __grid_constant__ TileLists plan) {
  __shared__ ListedTile tile;
  __shared__ Panel<ListedTile::QueryTile> panel;
  check_ids(params.batch_x);
  check_ids(params.batch_y);
  TileWork::for_each(plan, blockIdx.x, params.batch_x.rows, [&](const TileWork& work) {
    const Range points = load_queries(params, work.first_query(), tile);
    const int64_t split_points =
        round_up(divide_up(std::max<int64_t>(points.size(), 0), work.splits), ListedTile::kPoints);
    const int64_t first = points.clamp(points.begin + (work.split * split_points));
    tile.start_lists(params, plan, work);
    tile.offer_exactly<T>(
        params, points.clamp(first + split_points) - first, [&](int64_t i) { return first + i; }, panel);
    tile.finish(params, plan, work);
  });
}

void launch_for_one(Gpu device, const NearestParams& params, int resident_blocks) {
  const int max_blocks = std::min(2 * resident_blocks, kArrivalCounters);
  const int64_t tiles = divide_up(params.batch_x.rows, kTile);
  const int64_t splits = std::clamp<int64_t>(max_blocks / tiles, 1, divide_up(params.batch_y.rows, kTile));
  const Scratch<Neighbour> results(device, int64_t{max_blocks} * kTile);
  const SplitWorkspace workspace{static_cast<int>(splits), results.data(), counters_of(device).arrivals};
  visit_float(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = tiles * splits}, nearest_by_tile<T>, params, workspace);
  });
}

void launch_for_several(Gpu device, const NearestParams& params, int resident_blocks) {
  TileLists plan = TileLists::plan(params, resident_blocks, TileLists::kPoints);
  const Scratch<Neighbour> items(device, plan.total_items());
  plan.items = items.data();
  plan.arrivals = counters_of(device).arrivals;
  visit_float(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = plan.blocks}, neighbours_by_tile<T>, params, plan);
  });
}

}  // namespace

void launch_tiled_nearest(Gpu device, const NearestParams& params) {
  const int resident_blocks = kBlocksPerSm * planned_multiprocessors(device);
  is_plain_nearest(params) ? launch_for_one(device, params, resident_blocks)
                           : launch_for_several(device, params, resident_blocks);
}

}  // namespace backreel::detail::gpu::nearest
