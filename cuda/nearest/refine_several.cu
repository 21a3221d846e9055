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
  pdl_sync();
  if (query >= filter.query_count) return;
  QueryState state = filter.queries[query];
  if (!state.is_filtered()) return;
  lower_threshold(filter, state, filter.sample.groups, [&](int i) { return filter.minima_of(query)[i]; });
  if (lane_index() == 0) filter.queries[query] = state;
}

// Moves the candidates that pass the final threshold to the first slots. None means the fallback.
__device__ int narrow_hits(const FilterParams& filter, int query, QueryState& state) {
  if (!state.is_filtered()) return 0;
  ScoredPoint* hits = filter.candidates_of(query);
  const int listed = min(state.candidates, filter.plan.slots);
  lower_threshold(filter, state, listed,
                  [&](int i) { return min(__float_as_uint(hits[i].score), __float_as_uint(kMaxThreshold)); });
  const int kept = compact(hits, listed, [&](ScoredPoint hit) { return fabsf(hit.score) < state.threshold; });
  const bool has_neighbours =
      kept == state.batch.size() || (listed == state.candidates && filter.is_bounded(state));
  return has_neighbours && kept <= max_candidates(filter.needed, state.batch.size()) ? kept : 0;
}

// It does not call pdl_launch_dependents: the fallback's blocks would crowd onto the SMs that are free first.
template <class T>
__global__ void __launch_bounds__(WarpLists::kThreads, WarpLists::kBlocksPerSm)
    refine_several(const NearestParams params, const FilterParams filter, Neighbour* items) {
  ptx::pdl_wait();
  WarpLists::for_each_query(params, items, [&](int64_t query, NeighbourList& list) {
    QueryState state = filter.queries[query];
    const PointRange batch = state.batch;
    const int count = batch.is_filtered() ? narrow_hits(filter, query, state) : batch.size();
    if (batch.is_filtered() && count == 0) {
      __syncwarp();
      if (lane_index() == 0) add_to_fallback(filter, query, state);
      return;
    }
    const auto row_at = [&](int i) {
      return batch.is_filtered() ? filter.points.row_at(filter.candidates_of(query)[i].position, batch)
                                 : batch.begin + i;
    };
    offer_rows<T>(params, query, count, row_at, list);
    list.answer(params, query);
  });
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
  const WarpLists lists(device, params);
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, lists.grid(), refine_several<T>, params, filter, lists.items());
  });
}

}  // namespace backreel::detail::gpu::nearest
