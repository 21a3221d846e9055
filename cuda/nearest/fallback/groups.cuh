#pragma once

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

// The position in one of a hard query's first slots, or -1. Hits far above the threshold may be another
// cluster's.
__device__ inline int labelled_position(const FilterParams& filter, int query, const QueryState& state,
                                        int slot) {
  if (slot >= state.candidates || state.threshold == kInfinity) return -1;
  const ScoredPoint hit =
      filter.has_sample() ? filter.candidates_of(query)[slot] : filter.transposed_candidate(query, slot);
  return fabsf(hit.score) < 2 * state.threshold ? hit.position : -1;
}

// Some lanes' part of a hard query's labelled positions. The whole warp calls least().
struct Labelled {
  static constexpr int kLanes = 4;
  static constexpr int kSlots = Fallback::kLabelledSlots / kLanes;

  int query = -1;
  int last_position = 0;  // Of its batch.
  int positions[kSlots];

  __device__ Labelled(const FilterParams& filter, int i) {
    if (i < filter.fallback.counts->hard) query = filter.fallback.listed[i];
    const QueryState state = query >= 0 ? filter.queries[query] : QueryState{};
    last_position = state.batch.end - 1;
#pragma unroll
    for (int j = 0; j < kSlots; ++j) {
      positions[j] = labelled_position(filter, query, state, (j * kLanes) + (lane_index() % kLanes));
    }
  }

  template <class Value>
  __device__ int least(const Value& value) const {
    int own = last_position;
#pragma unroll
    for (const int position : positions) own = min(own, position >= 0 ? value(position) : own);
    return warp_reduce<kLanes>(own, [](int a, int b) { return min(a, b); });
  }
};

// A point's label is the first candidate of any query that has it.
__device__ inline void label_points(const FilterParams& filter, Share share) {
  share.for_each_with_warp<Labelled::kLanes>(filter.fallback.counts->hard, [&](int i) {
    const Labelled labelled(filter, i);
    const int first = labelled.least([](int position) { return position; });
#pragma unroll
    for (const int position : labelled.positions) {
      if (position > first && filter.fallback.labels[position] > first) {
        atomicMin(&filter.fallback.labels[position], first);
      }
    }
  });
}

__device__ inline int positions_per_share(const FilterParams& filter) {
  return static_cast<int>(divide_up(filter.points.count, filter.fallback.shares));
}

// A query's group is the least label of its candidates.
__device__ inline void count_groups(const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  share.for_each_with_warp<Labelled::kLanes>(fallback.counts->hard, [&](int i) {
    const Labelled labelled(filter, i);
    const int group = labelled.least([&](int position) { return fallback.labels[position]; });
    const int query = labelled.query;
    if (query < 0 || lane_index() % Labelled::kLanes != 0) return;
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
  for (int warp = 0; warp < kBlockThreads / kWarpThreads; ++warp) {
    start += warp_totals[0][warp] + (warp < warp_index() ? warp_totals[1][warp] : 0);
  }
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
