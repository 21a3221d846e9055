#include <bit>
#include <type_traits>

#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/distances.cuh"
#include "cuda/nearest/fallback/listing.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/primitives/launch.cuh"

// After the filter's pass for one neighbour, picks the winner among each query's candidates. A warp takes up
// to 32 queries, one to a lane, and spreads their distances over all its lanes.
namespace backreel::detail::gpu::nearest {
namespace {

constexpr int kThreads = 128;
// With fewer, the exact distance is as quick as an estimate.
constexpr int kMinEstimatedFeatures = 33;

// The points that may still win: consecutive rows from `first_point`, or those in the query's first slots.
struct Candidates {
  static constexpr int kInSlots = -1;
  int count = 0;
  int first_point = kInSlots;
};

// A plain search is Euclidean, with no index. It has a kernel of its own, since short searches wait for their
// instructions to arrive. Only an index is shuffled here, and it is one batch.
template <bool IsPlain>
__device__ int row_at(const FilterParams& filter, int position) {
  return IsPlain ? position : filter.points.row_at(position, {0, filter.points.count});
}

// Moves the candidates that pass the final threshold to the first slots, or leaves the query to the fallback.
template <bool IsPlain>
__device__ Candidates compact_candidates(const NearestParams& params, const FilterParams& filter, int query) {
  // Most queries have at most this many, which are loaded before their count is known.
  constexpr int kUnroll = 4;
  static_assert(FilterPlan::kSlotStep % kUnroll == 0);
  ScoredPoint loaded[kUnroll];
  const auto read_from = [&](int first) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) loaded[i] = filter.transposed_candidate(query, first + i);
  };
  read_from(0);
  QueryState state = filter.queries[query];
  if (state.batch.size() <= 0) {
    if (params.needs_points) params.no_points.raise(params.batch_x[query], query);
    params.answer(query, 0, {});
    return {};
  }
  if (!state.batch.is_filtered()) return {state.batch.size(), state.batch.begin};
  const int candidates = min(state.candidates, filter.plan.slots);
  bool is_complete = candidates == state.candidates && filter.is_bounded(state);

  Candidates kept;
  for (int first = 0;; read_from(first)) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i >= candidates || loaded[i].score >= state.threshold) continue;
      if (loaded[i].position == ScoredPoint::kUnlisted) {
        is_complete = false;
        continue;
      }
      if (kept.count < first + i) filter.transposed_candidate(query, kept.count) = loaded[i];
      kept = {kept.count + 1, kept.count == 0 ? loaded[i].position : Candidates::kInSlots};
    }
    first += kUnroll;
    if (first >= candidates) break;
  }
  if (is_complete && kept.count == 1) return {1, row_at<IsPlain>(filter, kept.first_point)};
  if (is_complete && kept.count > 1 && !prefers_fallback(filter, state, kept.count)) return kept;
  state.candidates = kept.count;
  add_to_fallback(filter, query, state);
  return {};
}

// The first lane whose `end` is beyond `position`.
__device__ int find_owner_lane(int position, int end) {
  int lane = 0;
#pragma unroll
  for (int step = kWarpThreads / 2; step > 0; step /= 2) {
    if (warp_shuffle(end, lane + step - 1) <= position) lane += step;
  }
  return lane;
}

// Balances the candidates of a warp's queries over its lanes, since most queries have none to compare and a
// few have many. The whole warp calls `distance_of(pairs, query, point)`, and the first `pairs` lanes count.
// Each result then goes to `collect(distance, point)` in the query's own lane.
template <bool IsPlain, class Distance, class Collect>
__device__ void for_each_pair(const FilterParams& filter, int first_query, Candidates own,
                              const Distance& distance_of, const Collect& collect) {
  struct Result {
    std::invoke_result_t<Distance, int, int, int> distance;
    int point;
  };
  __shared__ Result block_results[kThreads];
  Result* results = &block_results[threadIdx.x - lane_index()];
  const int end = inclusive_sum(own.count);
  const int begin = end - own.count;
  const int total = warp_shuffle(end, kWarpThreads - 1);
  for (int done = 0; done < total; done += kWarpThreads) {
    const int pairs = min(total - done, kWarpThreads);
    const int position = done + min(lane_index(), pairs - 1);
    const int owner = find_owner_lane(position, end);
    const int rank = position - warp_shuffle(begin, owner);
    const int first_point = warp_shuffle(own.first_point, owner);
    const int query = first_query + owner;
    const int point = first_point == Candidates::kInSlots
                          ? row_at<IsPlain>(filter, filter.transposed_candidate(query, rank).position)
                          : first_point + rank;
    results[lane_index()] = {distance_of(pairs, query, point), point};
    __syncwarp();
#pragma unroll 1
    for (int lane = max(begin - done, 0); lane < min(end - done, kWarpThreads); ++lane) {
      collect(results[lane].distance, results[lane].point);
    }
    __syncwarp();
  }
}

// Called by the whole warp. Leaves only the winner wherever f32 can tell it from the rest.
template <bool IsPlain, class T>
__device__ Candidates narrow_in_f32(const NearestParams& params, const FilterParams& filter, int first_query,
                                    Candidates own) {
  constexpr int kSubwarps = kWarpThreads / kEstimateLanes;
  const int features = static_cast<int>(params.features);
  const auto estimate = [&](int pairs, int query, int point) {
    float result = 0;
    for (int done = 0; done < pairs; done += kSubwarps) {
      const int pair = done + (lane_index() / kEstimateLanes);
      const float found = estimate_distance(Row<T>(params.x, warp_shuffle(query, pair), features),
                                            Row<T>(params.y, warp_shuffle(point, pair), features), features);
      const float own_pair = warp_shuffle(found, lane_index() % kSubwarps * kEstimateLanes);
      if (lane_index() >= done) result = own_pair;
    }
    return result;
  };
  float best = kInfinity;
  float second = best;
  int winner = 0;
  const auto collect = [&](float distance, int point) {
    if (distance < second) second = fmaxf(best, distance);
    if (distance < best) {
      best = distance;
      winner = point;
    }
  };
  for_each_pair<IsPlain>(filter, first_query, own.count > 1 ? own : Candidates{}, estimate, collect);
  return is_surely_less(best, second, features) ? Candidates{1, winner} : own;
}

template <bool IsPlain, class T>
__global__ void __launch_bounds__(kThreads, 4)
    refine_nearest(int warp_queries, const NearestParams params, const FilterParams filter) {
  const int first_query = static_cast<int>(thread_index() / kWarpThreads) * warp_queries;
  const int query = first_query + lane_index();
  const bool has_query = lane_index() < warp_queries && query < filter.query_count;
  ptx::pdl_wait();

  Candidates own = has_query ? compact_candidates<IsPlain>(params, filter, query) : Candidates{};
  __syncwarp();
  const MetricId metric = IsPlain ? MetricId::euclidean : params.metric;
  if (metric == MetricId::euclidean && params.features >= kMinEstimatedFeatures) {
    own = narrow_in_f32<IsPlain, T>(params, filter, first_query, own);
  }
  if (own.count == 1 && params.distances == nullptr) {
    params.out[query] = own.first_point;
    own = {};
  }

  const auto exact = [&](int pairs, int query, int point) {
    if (lane_index() >= pairs) return 0.0;
    return exact_distance(metric, Row<T>(params.x, query, params.features),
                          Row<T>(params.y, point, params.features));
  };
  Neighbour closest;
  for_each_pair<IsPlain>(filter, first_query, own, exact,
                         [&](double distance, int point) { closest.offer(distance, point); });
  if (own.count > 0) params.answer(query, 0, closest);
}

}  // namespace

void launch_refine_nearest(Gpu device, const NearestParams& params, const FilterParams& filter) {
  // Fewer queries to a warp keep the GPU busy when they are few.
  const int wanted_warps = 16 * traits_of(device).multiprocessors;
  const auto warp_queries = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp(filter.query_count / wanted_warps, 1, kWarpThreads))));
  const Grid grid{.blocks = divide_up(filter.query_count, warp_queries * kThreads / kWarpThreads),
                  .threads = kThreads,
                  .pdl = true};
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, grid,
                params.metric == MetricId::euclidean && !filter.points.is_shuffled ? refine_nearest<true, T>
                                                                                   : refine_nearest<false, T>,
                warp_queries, params, filter);
  });
}

}  // namespace backreel::detail::gpu::nearest
