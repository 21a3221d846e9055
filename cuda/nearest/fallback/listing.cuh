#pragma once

#include "cuda/nearest/filter_params.h"

namespace backreel::detail::gpu::nearest {

// Whether the fallback is the faster way for a query with this many candidates. It costs much to start, so
// until about as much has been spent, queries with too many are refined all the same. Once it is sure to run,
// it costs little more to give it others.
__device__ inline bool prefers_fallback(const FilterParams& filter, const QueryState& state, int candidates) {
  if (candidates <= 2 * filter.needed) return false;
  const int limit = max_candidates(filter.needed, state.batch.size(), filter.packed_x.slices);
  if (candidates <= limit / 2) return false;
  int& spared = filter.fallback.counts->spared_candidates;
  if (__ldcg(&spared) >= filter.fallback.max_spared) return true;
  // A very long list would hold up the kernel.
  return candidates > limit &&
         (atomicAdd(&spared, candidates) >= filter.fallback.max_spared || candidates > 4 * limit);
}

// Leaves a query of a filtered batch to the fallback. `state` is what the filter has learned of it, and
// counts only the candidates that are in its slots.
__device__ inline void add_to_fallback(const FilterParams& filter, int query, const QueryState& state) {
  const Fallback& fallback = filter.fallback;
  if (state.length == QueryState::kTied || state.length == QueryState::kAllNan) {
    fallback.listed[filter.query_count - 1 - atomicAdd(&fallback.counts->tied, 1)] = query;
    return;
  }
  fallback.listed[atomicAdd(&fallback.counts->hard, 1)] = query;
  if (state.batch.size() > fallback.counts->max_batch) {
    atomicMax(&fallback.counts->max_batch, state.batch.size());
  }
  filter.queries[query].candidates = state.candidates;
  filter.queries[query].kth_score = state.kth_score;
  filter.queries[query].threshold = filter.is_bounded(state) ? state.threshold : kInfinity;
}

}  // namespace backreel::detail::gpu::nearest
