// The fourth step of a filtered search: it chooses among each query's candidates by their exact distances.
#include <bit>

#include "exact.cuh"
#include "hopper/barrier.cuh"
#include "launchers.h"
#include "leftovers.cuh"
#include "visit_dtype.h"

namespace backreel::detail::gpu {
namespace {

constexpr int kSettleThreads = 128;

// Moves the candidates that are under the final bar to the first slots, and counts them. Zero stands for a
// query that is left to the direct kernel.
__device__ int keep_survivors(const FilterJob& job, int query) {
  const QueryState state = job.queries[query];
  if (!state.is_filtered() || state.candidates > job.plan.slots ||
      !job.bound.rules_out_long_points(state.least_score, state.length)) {
    return 0;
  }
  if (state.candidates == 1) return 1;
  const float radius = job.frames[Frame::of_batch_at(state.first_point)].radius;
  const float bar = job.bound.bar(state.least_score, state.length, radius);
  int kept = 0;
  for (int slot = 0; slot < state.candidates; ++slot) {
    const Candidate candidate = job.candidate(query, slot);
    if (candidate.score < bar) job.candidate(query, kept++) = candidate;
  }
  // A distance costs several times as much here as in a tile.
  return kept <= (state.end_point - state.first_point) / 8 ? kept : 0;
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

// Each of a warp's first lanes has a query. Their candidates are lined up and dealt to all lanes, since most
// queries need no distance at all and a few need many.
template <class T>
__global__ void __launch_bounds__(kSettleThreads)
    settle(const NearestKernel kernel, const FilterJob job, int warp_queries) {
  __shared__ double distances[kSettleThreads];
  __shared__ int points[kSettleThreads];
  ptx::let_next_kernel_start();
  const int first_query = static_cast<int>(thread_index() / kWarpThreads) * warp_queries;
  const int query = first_query + lane_index();
  const bool has_query = lane_index() < warp_queries && query < job.query_count;
  ptx::wait_for_previous_kernel();

  const int survivors = has_query ? keep_survivors(job, query) : 0;
  const uint32_t left_over = __ballot_sync(kWholeWarp, has_query && survivors == 0);
  if (left_over != 0 && lane_index() == 0) add_leftovers(job.leftovers, first_query, left_over);
  __syncwarp();

  const bool is_decided = survivors == 1 && kernel.distances == nullptr;
  if (is_decided) kernel.out[query] = job.candidate(query, 0).point;
  const int count = is_decided ? 0 : survivors;
  const int end = inclusive_sum(count);
  const int total = from_lane(end, kWarpThreads - 1);
  const int first_thread = threadIdx.x - lane_index();
  Closest closest;
  for (int done = 0; done < total; done += kWarpThreads) {
    const int position = done + lane_index();
    const int owner = lane_that_holds(position, end);
    const int slot = position - from_lane(end - count, owner);
    if (position < total) {
      const int point = job.candidate(first_query + owner, slot).point;
      points[threadIdx.x] = point;
      distances[threadIdx.x] = exact_distance<T>(kernel, first_query + owner, point);
    }
    __syncwarp();
    for (int lane = max(end - count - done, 0); lane < min(end - done, kWarpThreads); ++lane) {
      closest.offer(distances[first_thread + lane], points[first_thread + lane]);
    }
    __syncwarp();
  }
  if (count > 0) kernel.answer(query, closest);
}

}  // namespace

void launch_settle(Gpu device, const NearestKernel& kernel, const FilterJob& job) {
  // Fewer queries to a warp keep the GPU busy when they are few.
  const int wanted_warps = 8 * GpuRuntime::of(device).traits().multiprocessors;
  const auto warp_queries = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp(job.query_count / wanted_warps, 1, kWarpThreads))));
  const Grid grid{.blocks = divide_up(job.query_count, warp_queries * kSettleThreads / kWarpThreads),
                  .threads = kSettleThreads,
                  .starts_early = portable_kernels_can_wait(device)};
  visit_among<float, BFloat16, Half>(
      kernel.dtype, [&]<class T>() { launch_grid(device, grid, settle<T>, kernel, job, warp_queries); });
}

}  // namespace backreel::detail::gpu
