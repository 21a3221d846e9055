#pragma once

#include "cuda/nearest/neighbour_list.cuh"
#include "cuda/nearest/tile.cuh"

// A block's search for several neighbours of a tile of queries. Each warp has four of the queries to itself.
namespace backreel::detail::gpu::nearest {

// One block's part of the work: a tile of queries, and a split of their points.
struct TileWork {
  int64_t queries;  // Of all tiles.
  int64_t tile;
  int split, splits;

  __device__ int64_t first_query() const { return tile * TileLists::kQueries; }
  __device__ int tile_queries() const {
    return static_cast<int>(Range{0, TileLists::kQueries}.clamp(queries - first_query()));
  }

  // Calls search(work) for each part that falls to this one of the plan's blocks.
  template <class Search>
  __device__ static void for_each(const TileLists& plan, int block, int64_t queries, const Search& search) {
    const int64_t tiles = divide_up(queries, TileLists::kQueries);
    const int splits = plan.splits_for(queries);
    for (int64_t part = block; part < tiles * splits; part += plan.blocks) {
      __syncthreads();
      search(TileWork{queries, part % tiles, static_cast<int>(part / tiles), splits});
    }
  }

  // Points are split only where there are blocks enough for all parts, so those lists are not used twice.
  __device__ Neighbour* list_items(const TileLists& plan, int of_split, int query) const {
    return plan.items +
           (((of_split * queries) + (tile % plan.blocks * TileLists::kQueries) + query) * plan.capacity);
  }
};

// In shared memory. The whole block calls these.
struct ListedTile : QueryTile<TileLists::kQueries> {
  static_assert(kPointThreads == kWarpThreads && kPoints == TileLists::kPoints);

  NeighbourList lists[kQueries];

  // Calls body(i) for each of the warp's queries that exists.
  template <class Body>
  __device__ void for_each_query(const Body& body) {
#pragma unroll 1
    for (int q = 0; q < kThreadTile && queries[thread_query(q)] >= 0; ++q) body(thread_query(q));
  }

  __device__ void start_lists(const NearestParams& params, const TileLists& plan, const TileWork& work) {
    for_each_query(
        [&](int i) { lists[i].start(work.list_items(plan, work.split, i), kept_neighbours(params)); });
  }

  __device__ bool may_choose(const NearestParams& params, int i, int64_t row) const {
    return batches[i].contains(row) && params.allows(queries[i], row);
  }

  // Offers row_at(0) to row_at(count - 1) to every query.
  template <class T, class RowAt>
  __device__ __forceinline__ void offer_exactly(const NearestParams& params, int64_t count,
                                                const RowAt& row_at, Panel<QueryTile>& panel) {
    for_each_exact_tile<T, QueryTile>(
        params, params.metric, *this, count, row_at, panel, [&](int64_t first, const auto& distances) {
#pragma unroll
          for (int p = 0; p < kThreadTile; ++p) {
            const int64_t row = first + thread_point(p) < count ? row_at(first + thread_point(p)) : -1;
#pragma unroll
            for (int q = 0; q < kThreadTile; ++q) {
              if (may_choose(params, thread_query(q), row)) {
                lists[thread_query(q)].offer({distances[q][p], row});
              }
            }
          }
          for_each_query([&](int i) { lists[i].make_room(); });
        });
  }

  // The last split to finish answers.
  __device__ void finish(const NearestParams& params, const TileLists& plan, const TileWork& work) {
    for_each_query([&](int i) {
      lists[i].trim();
      if (work.splits == 1) return lists[i].answer(params, queries[i]);
      for (int rank = lists[i].count() + lane_index(); rank < lists[i].k(); rank += kWarpThreads) {
        lists[i].items()[rank] = {};
      }
    });
    if (work.splits == 1) return;
    __syncthreads();
    if (__syncthreads_or(threadIdx.x == 0 && ptx::arrive_is_last(plan.arrivals + work.tile, work.splits)) ==
        0) {
      return;
    }
    for_each_query([&](int i) {
      merge_splits(plan, work, i);
      lists[i].answer(params, queries[i]);
    });
  }

 private:
  // Takes the first of each other list, then the second, and so on until a whole round brings nothing.
  __device__ void merge_splits(const TileLists& plan, const TileWork& work, int query) {
    NeighbourList& list = lists[query];
    const int64_t total = int64_t{work.splits} * list.k();
    int64_t end = work.splits;
    for (int64_t first = 0; first < min(end, total); first += kWarpThreads) {
      const int64_t i = first + lane_index();
      const auto split = static_cast<int>(i % work.splits);
      const bool is_taken = i < total && split != work.split &&
                            list.offer(work.list_items(plan, split, query)[i / work.splits]);
      if (__any_sync(kFullMask, is_taken)) end = first + kWarpThreads + work.splits;
      list.make_room();
    }
    list.trim();
  }
};

}  // namespace backreel::detail::gpu::nearest
