#include <bit>
#include <type_traits>

#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/distances.cuh"
#include "cuda/nearest/fallback/listing.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"

// After the filter's pass for one neighbour, picks the winner among each query's candidates. A subwarp takes
// a query, and a warp spreads its queries' distances over all its lanes.
namespace backreel::detail::gpu::nearest {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 4;
// With fewer, the exact distance is as quick as an estimate.
constexpr int kMinEstimatedFeatures = 33;

// Its first lane leads it. It is only wider than one lane where that keeps the GPU busy.
struct Subwarp {
  int lane_bits;

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ int rank() const { return lane_index() & (lanes() - 1); }
  __device__ int leader() const { return lane_index() - rank(); }
  __device__ int query_of(int lane) const {
    return static_cast<int>(((blockIdx.x * kThreads) + threadIdx.x - lane_index() + lane) >> lane_bits);
  }
  // The whole warp calls it.
  __device__ uint32_t ballot(bool vote) const {
    return __ballot_sync(kFullMask, vote) & (bits_below(lanes()) << leader());
  }
};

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
// The whole warp calls it, and only the leaders get any.
template <bool IsPlain>
__device__ Candidates compact_candidates(const NearestParams& params, const FilterParams& filter,
                                         Subwarp subwarp) {
  const int query = subwarp.query_of(lane_index());
  const bool exists = query < filter.query_count;
  const auto read = [&](int slot, int end) {
    return slot < end ? filter.transposed_candidate(query, slot) : ScoredPoint{};
  };
  // The first is loaded before their count is known, and each later one a round ahead.
  ScoredPoint next = read(subwarp.rank(), exists ? filter.plan.slots : 0);
  QueryState state = exists ? filter.queries[query] : QueryState{};
  const int listed = min(state.candidates, filter.plan.slots);
  int kept = 0;
  int own_position = -1;  // Of one that this lane has kept.
  bool is_complete = listed == state.candidates && filter.is_bounded(state);
#pragma unroll 1
  for (int slot = subwarp.rank(); __any_sync(kFullMask, slot < listed); slot += subwarp.lanes()) {
    const ScoredPoint own = next;
    next = read(slot + subwarp.lanes(), listed);
    const bool passes = slot < listed && own.score < state.threshold;
    const bool stays = passes && own.position != ScoredPoint::kUnlisted;
    const uint32_t staying = subwarp.ballot(stays);
    const int new_slot = kept + __popc(staying & bits_below(lane_index()));
    // Any lane that was to read that slot has voted by its value.
    if (stays && new_slot < slot) filter.transposed_candidate(query, new_slot) = own;
    if (stays) own_position = own.position;
    is_complete &= stays == passes;
    kept += __popc(staying);
  }
  is_complete = subwarp.ballot(!is_complete) == 0;
  const int position = warp_shuffle(own_position, __ffs(subwarp.ballot(own_position >= 0)) - 1);

  if (subwarp.rank() != 0 || !exists) return {};
  if (is_complete && kept == 1) return {1, row_at<IsPlain>(filter, position)};
  if (state.batch.size() <= 0) {
    if (params.needs_points) params.no_points.raise(params.batch_x[query], query);
    params.answer(query, 0, {});
    return {};
  }
  if (!state.batch.is_filtered()) return {state.batch.size(), state.batch.begin};
  if (is_complete && kept > 1 && !prefers_fallback(filter, state, kept)) return {kept};
  state.candidates = kept;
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
// Each result then goes to `collect(distance, point)` in the query's subwarp, whose lanes take every
// `step`-th from their rank on.
template <bool IsPlain, class Distance, class Collect>
__device__ void for_each_pair(const FilterParams& filter, Subwarp subwarp, Candidates own, int step,
                              const Distance& distance_of, const Collect& collect) {
  struct Result {
    std::invoke_result_t<Distance, int, int, int> distance;
    int point;
  };
  __shared__ Result block_results[kThreads];
  Result* results = &block_results[threadIdx.x - lane_index()];
  const int end = inclusive_sum(own.count);
  const int begin = warp_shuffle(end - own.count, subwarp.leader());
  const int total = warp_shuffle(end, kWarpThreads - 1);
  for (int done = 0; done < total; done += kWarpThreads) {
    const int pairs = min(total - done, kWarpThreads);
    const int position = done + min(lane_index(), pairs - 1);
    const int owner = find_owner_lane(position, end);
    const int rank = position - warp_shuffle(begin, owner);
    const int first_point = warp_shuffle(own.first_point, owner);
    const int query = subwarp.query_of(owner);
    const int point = first_point == Candidates::kInSlots
                          ? row_at<IsPlain>(filter, filter.transposed_candidate(query, rank).position)
                          : first_point + rank;
    results[lane_index()] = {distance_of(pairs, query, point), point};
    __syncwarp();
#pragma unroll 1
    for (int lane = max(begin - done, 0) + subwarp.rank(); lane < min(end - done, kWarpThreads);
         lane += step) {
      collect(results[lane].distance, results[lane].point);
    }
    __syncwarp();
  }
}

// Called by the whole warp. Leaves only the winner wherever f32 can tell it from the rest.
template <bool IsPlain, class T>
__device__ Candidates narrow_in_f32(const NearestParams& params, const FilterParams& filter, Subwarp subwarp,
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
  for_each_pair<IsPlain>(filter, subwarp, own.count > 1 ? own : Candidates{}, 1, estimate, collect);
  // Only a leader has a count, and has seen all its query's estimates.
  return own.count > 1 && is_surely_less(best, second, features) ? Candidates{1, winner} : own;
}

template <bool IsPlain, class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    refine_nearest(const Subwarp subwarp, const NearestParams params, const FilterParams filter) {
  const int query = subwarp.query_of(lane_index());
  // The fallback is not launched early, since it then runs slower.
  ptx::pdl_wait();
  Candidates own = compact_candidates<IsPlain>(params, filter, subwarp);
  __syncwarp();
  const MetricId metric = IsPlain ? MetricId::euclidean : params.metric;
  if (metric == MetricId::euclidean && params.features >= kMinEstimatedFeatures &&
      __any_sync(kFullMask, own.count > 1)) {
    own = narrow_in_f32<IsPlain, T>(params, filter, subwarp, own);
  }
  if (own.count == 1 && params.distances == nullptr) {
    params.out[query] = own.first_point;
    own = {};
  }
  if (!__any_sync(kFullMask, own.count > 0)) return;

  const auto exact = [&](int pairs, int query, int point) {
    if (lane_index() >= pairs) return 0.0;
    return exact_distance(metric, Row<T>(params.x, query, params.features),
                          Row<T>(params.y, point, params.features));
  };
  // One lane compares a few sooner than several lanes could merge them.
  const int lanes = __any_sync(kFullMask, own.count > 8) ? subwarp.lanes() : 1;
  Neighbour closest;
  for_each_pair<IsPlain>(filter, subwarp, own, lanes, exact,
                         [&](double distance, int point) { closest.offer(distance, point); });
  closest = warp_closest(closest, lanes);
  if (own.count > 0) params.answer(query, 0, closest);
}

}  // namespace

void launch_refine_nearest(Gpu device, const NearestParams& params, const FilterParams& filter) {
  const int wave_threads = kBlocksPerSm * kThreads * planned_multiprocessors(device);
  const unsigned lanes = std::clamp(wave_threads / filter.query_count, 1, kWarpThreads);
  const Subwarp subwarp{std::countr_zero(std::bit_floor(lanes))};
  const Grid grid{.blocks = divide_up(int64_t{filter.query_count} << subwarp.lane_bits, kThreads),
                  .threads = kThreads,
                  .pdl = true};
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, grid,
                params.metric == MetricId::euclidean && !filter.points.is_shuffled ? refine_nearest<true, T>
                                                                                   : refine_nearest<false, T>,
                subwarp, params, filter);
  });
}

}  // namespace backreel::detail::gpu::nearest
