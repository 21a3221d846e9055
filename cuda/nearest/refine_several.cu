#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/fallback/listing.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/neighbour_list.cuh"
#include "cuda/nearest/select.cuh"

// What follows each pass of a search for several neighbours, a warp to a query: the threshold from the
// sample's minima, and the answer from the hits.
namespace backreel::detail::gpu::nearest {
namespace {

// Lowers the threshold by the k-th least of these scores' bits, which belong to different points.
template <class Bits>
__device__ void lower_threshold(const FilterParams& filter, QueryState& query, int count, const Bits& bits) {
  const BatchStats stats = filter.stats_of(query.batch);
  const uint32_t kth = kth_least(count, filter.needed + min(stats.long_points, count), bits);
  if (kth >= __float_as_uint(query.kth_score)) return;
  query.kth_score = __uint_as_float(kth);
  const float threshold =
      filter.metric == MetricId::inner_product
          ? query.kth_score + stats.slack + (2 * filter.bound.product_error(query.length, stats.radius))
          : filter.bound.threshold(query.kth_score, query.length, stats.radius);
  query.threshold = fminf(query.threshold, threshold);
}

__global__ void __launch_bounds__(WarpLists::kThreads) find_thresholds(const FilterParams filter) {
  const auto query = static_cast<int>(thread_index() / kWarpThreads);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (query >= filter.query_count) return;
  QueryState state = filter.queries[query];
  if (!state.is_filtered()) return;
  lower_threshold(filter, state, filter.sample.groups, [&](int i) { return filter.minima_of(query)[i]; });
  if (lane_index() != 0) return;
  filter.queries[query].kth_score = state.kth_score;
  filter.queries[query].threshold = state.threshold;
}

// Lists the positions of the hits that pass the final threshold, or returns null for the fallback.
__device__ NeighbourList* list_candidates(const NearestParams& params, const FilterParams& filter,
                                          const WarpLists::Memory& lists, const ScoredPoint* hits,
                                          QueryState& state) {
  if (!state.is_filtered()) return nullptr;
  const bool lost_hits = state.candidates > filter.plan.slots;
  state.candidates = min(state.candidates, filter.plan.slots);
  lower_threshold(filter, state, state.candidates,
                  [&](int i) { return min(__float_as_uint(hits[i].score), __float_as_uint(kMaxThreshold)); });
  // Mostly they fit the short list. Otherwise the first round only counts them.
  for (int room = WarpLists::kSharedItems;;) {
    NeighbourList& list = lists.start(params, room);
#pragma unroll 4
    for (int i = lane_index(); i < state.candidates; i += kWarpThreads) {
      const ScoredPoint hit = hits[i];
      if (fabsf(hit.score) < state.threshold) list.append({0, hit.position}, room);
    }
    const int count = list.count();
    if (room > WarpLists::kSharedItems) return &list;
    const bool has_neighbours = count == state.batch.size() || (!lost_hits && filter.is_bounded(state));
    const bool refines = lane_index() == 0 && has_neighbours && !prefers_fallback(filter, state, count);
    if (!__any_sync(kFullMask, refines)) return nullptr;
    if (count <= room) return &list;
    room = count;
  }
}

template <class T>
__device__ void refine_query(const NearestParams& params, const FilterParams& filter,
                             const WarpLists::Memory& lists, int query) {
  QueryState state = filter.queries[query];
  const PointRange batch = state.batch;
  NeighbourList* candidates = batch.is_filtered()
                                  ? list_candidates(params, filter, lists, filter.candidates_of(query), state)
                                  : &lists.start(params, 0);
  if (candidates == nullptr) {
    __syncwarp();
    if (lane_index() == 0) add_to_fallback(filter, query, state);
    return;
  }
  NeighbourList& list = *candidates;
  if (!batch.is_filtered() && lane_index() < batch.size()) list.append({0, batch.begin + lane_index()});

  const int count = list.count();
  for (int i = lane_index(); i < count; i += kWarpThreads) {
    Neighbour& item = list.items()[i];
    item.row = filter.points.row_at(static_cast<int>(item.row), batch);
    // A lane reads its row a line at a time, and with few queries no other warp hides that.
    if (filter.query_count <= kMaxBlockQueries) Row<T>(params.y, item.row, params.features).prefetch(0, 1);
  }
  if (params.exclude_self) {
    __syncwarp();
    list.truncate(compact(list.items(), count, [&](const Neighbour& item) { return item.row != query; }));
  }
  list.measure<T>(params, query);
  list.trim();
  list.answer(params, query);
}

template <class T>
__global__ void __launch_bounds__(WarpLists::kThreads, WarpLists::kBlocksPerSm)
    refine_several(const NearestParams params, const FilterParams filter, const WarpLists::Memory lists) {
  ptx::pdl_wait();
  for (auto query = static_cast<int>(WarpLists::first_query()); query < filter.query_count;
       query += WarpLists::step()) {
    refine_query<T>(params, filter, lists, query);
  }
}

}  // namespace

void launch_thresholds(Gpu device, const FilterParams& filter) {
  launch_grid(device,
              {.blocks = divide_up(filter.query_count, WarpLists::kBlockWarps),
               .threads = WarpLists::kThreads,
               .pdl = true},
              find_thresholds, filter);
}

void launch_refine_several(Gpu device, const NearestParams& params, const FilterParams& filter) {
  const WarpLists lists(device, filter.query_count, filter.plan.slots);
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, lists.grid(), refine_several<T>, params, filter, lists.memory());
  });
}

}  // namespace backreel::detail::gpu::nearest
