#pragma once

#include "cuda/nearest/estimates.h"
#include "cuda/nearest/fallback/share.cuh"

// Sorts the hard queries so that those with candidates in common come together. Each function is a phase. The
// order affects the speed, never the answer.
namespace backreel::detail::gpu::nearest {

__device__ inline void clear_groups(const FilterParams& filter, Share share) {
  share.for_each(filter.points.count, [&](int position) {
    filter.fallback.labels[position] = position;
    filter.fallback.group_sizes[position] = 0;
  });
  if (threadIdx.x == 0) filter.fallback.share_sizes[share.index] = 0;
}

// Calls body(query, candidate) with a warp to a query and a lane to a slot. Lanes with no candidate get the
// batch's last position, and `false`.
template <class Body>
__device__ void for_each_labelled(const FilterParams& filter, Share share, const Body& body) {
  static_assert(Fallback::kLabelledSlots == kWarpThreads);
  share.for_each<kWarpThreads>(filter.fallback.counts->hard, [&](int i) {
    const int query = filter.fallback.listed[i];
    const QueryState state = filter.queries[query];
    ScoredPoint hit{kInfinity, 0};
    if (lane_index() < min(state.candidates, filter.plan.slots) && state.threshold < kInfinity) {
      hit = filter.has_sample() ? filter.candidates_of(query)[lane_index()]
                                : filter.transposed_candidate(query, lane_index());
    }
    const bool is_candidate = fabsf(hit.score) < state.threshold && hit.position >= state.batch.begin &&
                              hit.position < state.batch.end;
    body(query, is_candidate ? hit.position : state.batch.end - 1, is_candidate);
  });
}

// A point's label is the first candidate of any query that has it.
__device__ inline void label_points(const FilterParams& filter, Share share) {
  for_each_labelled(filter, share, [&](int /*query*/, int position, bool is_candidate) {
    const int first = __reduce_min_sync(kFullMask, position);
    int& label = filter.fallback.labels[position];
    if (is_candidate && first < label) atomicMin(&label, first);
  });
}

__device__ inline int positions_per_share(const FilterParams& filter) {
  return static_cast<int>(divide_up(filter.points.count, filter.fallback.shares));
}

// A query's group is the least label of its candidates.
__device__ inline void count_groups(const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  for_each_labelled(filter, share, [&](int query, int position, bool is_candidate) {
    const int group = __reduce_min_sync(kFullMask, is_candidate ? fallback.labels[position] : position);
    if (lane_index() != 0) return;
    fallback.group_of[query] = group;
    fallback.rank_in_group[query] = atomicAdd(&fallback.group_sizes[group], 1);
    atomicAdd(&fallback.share_sizes[group / positions_per_share(filter)], 1);
  });
}

// A prefix sum of the groups' sizes. Each thread has a run of positions.
__device__ inline void place_groups(const FilterParams& filter, Share share) {
  __shared__ int warp_totals[2][kBlockThreads / kWarpThreads];
  const Fallback& fallback = filter.fallback;
  if (fallback.share_sizes[share.index] == 0) return;
  int before = 0;
  for (int i = threadIdx.x; i < share.index; i += kBlockThreads) before += fallback.share_sizes[i];
  const int run = static_cast<int>(divide_up(positions_per_share(filter), kBlockThreads));
  const int share_end = min((share.index + 1) * positions_per_share(filter), filter.points.count);
  const int begin = (share.index * positions_per_share(filter)) + (threadIdx.x * run);
  const int end = min(begin + run, share_end);
  int own = 0;
  for (int position = begin; position < end; ++position) own += fallback.group_sizes[position];
  const int inclusive = inclusive_sum(own);
  before = warp_sum(before);
  if (lane_index() == kWarpThreads - 1) {
    warp_totals[0][warp_index()] = before;
    warp_totals[1][warp_index()] = inclusive;
  }
  __syncthreads();
  int start = inclusive - own;
  for (int warp = 0; warp < kBlockThreads / kWarpThreads; ++warp)
    start += warp_totals[0][warp] + (warp < warp_index() ? warp_totals[1][warp] : 0);
  for (int position = begin; position < end; ++position) {
    fallback.group_starts[position] = start;
    start += fallback.group_sizes[position];
  }
}

__device__ inline void sort_queries(const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  share.for_each(fallback.counts->hard, [&](int i) {
    const int query = fallback.listed[i];
    fallback.sorted[fallback.group_starts[fallback.group_of[query]] + fallback.rank_in_group[query]] = query;
  });
}

}  // namespace backreel::detail::gpu::nearest
