// The fourth step of a filtered search: it chooses among each query's candidates.
#include <bit>
#include <limits>
#include <type_traits>

#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/distances.cuh"
#include "cuda/nearest/fallback.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/primitives/ptx.cuh"

namespace backreel::detail::gpu::search {
namespace {

constexpr int kSettleThreads = 128;
// With fewer, the exact distance is as quick as an estimate.
constexpr int kMinEstimatedFeatures = 33;

// The points that may still win: those that follow each other from `first_point`, or else those in the
// query's first slots.
struct Contenders {
  static constexpr int kInSlots = -1;
  int count = 0;
  int first_point = kInSlots;
};

// Moves the candidates that are under the final bar to the first slots. A query that gets none is left to the
// direct kernel.
__device__ Contenders find_contenders(const FilterJob& job, int query) {
  // Most queries have no more than these, which are read before it is known how many are there.
  constexpr int kAtOnce = 4;
  static_assert(FilterPlan::kSlotStep % kAtOnce == 0);
  ScoredPoint some[kAtOnce];
  const auto read_from = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) some[i] = job.candidate(query, first + i);
  };
  read_from(0);
  const QueryState state = job.queries[query];
  const bool is_usable = state.is_filtered() && state.candidates <= job.plan.slots &&
                         state.candidates <= most_worth_measuring(state.points()) &&
                         job.bound.rules_out_long_points(state.least_score, state.length);
  const int candidates = is_usable ? state.candidates : 0;

  Contenders kept;
  for (int first = 0;; read_from(first)) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= candidates || some[i].score >= state.bar) continue;
      if (kept.count < first + i) job.candidate(query, kept.count) = some[i];
      kept = {kept.count + 1, kept.count == 0 ? some[i].point : Contenders::kInSlots};
    }
    first += kAtOnce;
    if (first >= candidates) break;
  }
  return state.is_filtered() ? kept : Contenders{state.points(), state.first_point};
}

// The first lane whose `end` is beyond `position`.
__device__ int lane_that_holds(int position, int end) {
  int lane = 0;
#pragma unroll
  for (int step = kWarpThreads / 2; step > 0; step /= 2) {
    if (warp_shuffle(end, lane + step - 1) <= position) lane += step;
  }
  return lane;
}

// Lines up the contenders of a warp's queries and deals them to its lanes, since most queries have none to
// measure and a few have many. The whole warp calls `measure(pairs, query, point)`, of which the first
// `pairs` lanes count. Each result then goes to `collect(distance, point)` in the query's own lane.
template <class Measure, class Collect>
__device__ void measure_all(const FilterJob& job, int first_query, Contenders own, const Measure& measure,
                            const Collect& collect) {
  struct Result {
    std::invoke_result_t<Measure, int, int, int> distance;
    int point;
  };
  __shared__ Result block_results[kSettleThreads];
  Result* results = &block_results[threadIdx.x - lane_index()];
  const int end = inclusive_sum(own.count);
  const int begin = end - own.count;
  const int total = warp_shuffle(end, kWarpThreads - 1);
  for (int done = 0; done < total; done += kWarpThreads) {
    const int pairs = min(total - done, kWarpThreads);
    const int position = done + min(lane_index(), pairs - 1);
    const int owner = lane_that_holds(position, end);
    const int rank = position - warp_shuffle(begin, owner);
    const int first_point = warp_shuffle(own.first_point, owner);
    const int query = first_query + owner;
    const int point =
        first_point == Contenders::kInSlots ? job.candidate(query, rank).point : first_point + rank;
    results[lane_index()] = {measure(pairs, query, point), point};
    __syncwarp();
#pragma unroll 1
    for (int lane = max(begin - done, 0); lane < min(end - done, kWarpThreads); ++lane) {
      collect(results[lane].distance, results[lane].point);
    }
    __syncwarp();
  }
}

// By a whole warp. Leaves only the winner wherever f32 can tell it from the rest.
template <class T>
__device__ Contenders narrow_by_estimates(const NearestParams& params, const FilterJob& job, int first_query,
                                          Contenders own) {
  constexpr int kTeams = kWarpThreads / kEstimateLanes;
  const int features = static_cast<int>(params.features);
  const auto estimate = [&](int pairs, int query, int point) {
    float result = 0;
    for (int done = 0; done < pairs; done += kTeams) {
      const int pair = done + (lane_index() / kEstimateLanes);
      const float found = estimate_distance(Row<T>(params.x, warp_shuffle(query, pair), features),
                                            Row<T>(params.y, warp_shuffle(point, pair), features), features);
      const float own_pair = warp_shuffle(found, lane_index() % kTeams * kEstimateLanes);
      if (lane_index() >= done) result = own_pair;
    }
    return result;
  };
  float least = std::numeric_limits<float>::infinity();
  float second = least;
  int winner = 0;
  measure_all(job, first_query, own.count > 1 ? own : Contenders{}, estimate, [&](float distance, int point) {
    if (distance < second) second = fmaxf(least, distance);
    if (distance < least) {
      least = distance;
      winner = point;
    }
  });
  return is_surely_less(least, second, features) ? Contenders{1, winner} : own;
}

// Each of a warp's first lanes has a query. It does not let the next kernel start early, whose blocks would
// then crowd onto the multiprocessors that happen to be free.
template <class T>
__global__ void __launch_bounds__(kSettleThreads, 4)
    settle(const NearestParams params, const FilterJob job, int warp_queries) {
  const int first_query = static_cast<int>(thread_index() / kWarpThreads) * warp_queries;
  const int query = first_query + lane_index();
  const bool has_query = lane_index() < warp_queries && query < job.query_count;
  ptx::pdl_wait();

  Contenders own = has_query ? find_contenders(job, query) : Contenders{};
  const uint32_t left_over = __ballot_sync(kFullMask, has_query && own.count == 0);
  if (left_over != 0 && lane_index() == 0) add_leftovers(job.leftovers, first_query, left_over);
  __syncwarp();
  if (params.features >= kMinEstimatedFeatures) own = narrow_by_estimates<T>(params, job, first_query, own);
  if (own.count == 1 && params.distances == nullptr) {
    params.out[query] = own.first_point;
    own = {};
  }

  const auto exact = [&](int pairs, int query, int point) {
    if (lane_index() >= pairs) return 0.0;
    return exact_distance(Row<T>(params.x, query, params.features), Row<T>(params.y, point, params.features),
                          params.features);
  };
  Closest closest;
  measure_all(job, first_query, own, exact,
              [&](double distance, int point) { closest.offer(distance, point); });
  if (own.count > 0) params.answer(query, closest);
}

}  // namespace

void launch_settle(Gpu device, const NearestParams& params, const FilterJob& job) {
  // Fewer queries to a warp keep the GPU busy when they are few.
  const int wanted_warps = 16 * GpuRuntime::of(device).traits().multiprocessors;
  const auto warp_queries = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp(job.query_count / wanted_warps, 1, kWarpThreads))));
  const Grid grid{.blocks = divide_up(job.query_count, warp_queries * kSettleThreads / kWarpThreads),
                  .threads = kSettleThreads,
                  .pdl = true};
  visit_among<float, BFloat16, Half>(
      params.dtype, [&]<class T>() { launch_grid(device, grid, settle<T>, params, job, warp_queries); });
}

}  // namespace backreel::detail::gpu::search
