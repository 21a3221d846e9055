// The fourth step of a filtered search: it chooses among each query's candidates by their exact distances.
#include <bit>

#include "hopper/barrier.cuh"
#include "launchers.h"
#include "leftovers.cuh"
#include "pair_distances.cuh"
#include "visit_dtype.h"

namespace backreel::detail::gpu {
namespace {

constexpr int kSettleThreads = 128;

struct Survivors {
  int count;  // Zero stands for a query that is left to the direct kernel.
  int last_point;
};

// Moves the candidates that are under the final bar to the first slots.
__device__ Survivors keep_survivors(const FilterJob& job, int query) {
  // Most queries have no more than these, which are read before it is known how many are there.
  constexpr int kAtOnce = 4;
  static_assert(FilterPlan::kSlotStep % kAtOnce == 0);
  Candidate some[kAtOnce];
  const auto read_from = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) some[i] = job.candidate(query, first + i);
  };
  read_from(0);
  const QueryState state = job.queries[query];
  const bool is_certain = state.is_filtered() && state.candidates <= job.plan.slots &&
                          job.bound.rules_out_long_points(state.least_score, state.length);
  const int candidates = is_certain ? state.candidates : 0;

  Survivors kept{0, 0};
  for (int first = 0;; read_from(first)) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= candidates || some[i].score >= state.bar) continue;
      if (kept.count < first + i) job.candidate(query, kept.count) = some[i];
      kept = {kept.count + 1, some[i].point};
    }
    first += kAtOnce;
    if (first >= candidates) break;
  }
  // A distance costs several times as much here as in a tile.
  if (kept.count > (state.end_point - state.first_point) / 8) kept.count = 0;
  return kept;
}

// The first lane whose `end` is beyond `position`.
__device__ int lane_that_holds(int position, int end) {
  int lane = 0;
#pragma unroll
  for (int step = kWarpThreads / 2; step > 0; step /= 2) {
    if (from_lane(end, lane + step - 1) <= position) lane += step;
  }
  return lane;
}

// Each of a warp's first lanes has a query. Their candidates are lined up and measured together, since most
// queries need no distance at all and a few need many.
template <class T>
__global__ void __launch_bounds__(kSettleThreads, 6)
    settle(const NearestKernel kernel, const FilterJob job, int warp_queries) {
  __shared__ PairDistances distances[kSettleThreads / kWarpThreads];
  ptx::let_next_kernel_start();
  const int first_query = static_cast<int>(thread_index() / kWarpThreads) * warp_queries;
  const int query = first_query + lane_index();
  const bool has_query = lane_index() < warp_queries && query < job.query_count;
  ptx::wait_for_previous_kernel();

  const Survivors survivors = has_query ? keep_survivors(job, query) : Survivors{0, 0};
  const uint32_t left_over = __ballot_sync(kWholeWarp, has_query && survivors.count == 0);
  if (left_over != 0 && lane_index() == 0) add_leftovers(job.leftovers, first_query, left_over);
  const bool is_decided = survivors.count == 1 && kernel.distances == nullptr;
  if (is_decided) kernel.out[query] = survivors.last_point;
  __syncwarp();

  const int count = is_decided ? 0 : survivors.count;
  const int end = inclusive_sum(count);
  const int total = from_lane(end, kWarpThreads - 1);
  Closest closest;
  for (int done = 0; done < total; done += PairDistances::kMostPairs) {
    const int pairs = min(total - done, PairDistances::kMostPairs);
    const int position = done + min(lane_index(), pairs - 1);
    const int owner = lane_that_holds(position, end);
    const int point = job.candidate(first_query + owner, position - from_lane(end - count, owner)).point;
    const double distance = distances[warp_index()].measure<T>(kernel, pairs, first_query + owner, point);
#pragma unroll 1
    for (int pair = 0; pair < pairs; ++pair) {
      const Closest found{from_lane(distance, pair), from_lane(point, pair)};
      if (from_lane(owner, pair) == lane_index()) closest.offer(found.distance, found.row);
    }
  }
  if (count > 0) kernel.answer(query, closest);
}

}  // namespace

void launch_settle(Gpu device, const NearestKernel& kernel, const FilterJob& job) {
  // Fewer queries to a warp keep the GPU busy when they are few.
  const int wanted_warps = 12 * GpuRuntime::of(device).traits().multiprocessors;
  const auto warp_queries = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp(job.query_count / wanted_warps, 1, kWarpThreads))));
  const Grid grid{.blocks = divide_up(job.query_count, warp_queries * kSettleThreads / kWarpThreads),
                  .threads = kSettleThreads,
                  .starts_early = portable_kernels_can_wait(device)};
  visit_among<float, BFloat16, Half>(
      kernel.dtype, [&]<class T>() { launch_grid(device, grid, settle<T>, kernel, job, warp_queries); });
}

}  // namespace backreel::detail::gpu
