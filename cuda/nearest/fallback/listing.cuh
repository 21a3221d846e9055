#pragma once

#include "cuda/nearest/filter_params.h"

namespace backreel::detail::gpu::nearest {

// Leaves a query of a filtered batch to the fallback. `state` is what the filter has learned of it, and
// counts only the candidates that are in its slots.
__device__ inline void add_to_fallback(const FilterParams& filter, int query, const QueryState& state) {
  const Fallback& fallback = filter.fallback;
  if (state.length == QueryState::kTied || state.length == QueryState::kAllNan) {
    fallback.listed[filter.query_count - 1 - atomicAdd(&fallback.counts->tied, 1)] = query;
    return;
  }
  fallback.listed[atomicAdd(&fallback.counts->hard, 1)] = query;
  if (state.batch.size() > fallback.counts->max_batch)
    atomicMax(&fallback.counts->max_batch, state.batch.size());
  filter.queries[query].candidates = state.candidates;
  filter.queries[query].kth_score = state.kth_score;
  filter.queries[query].threshold = filter.is_bounded(state) ? state.threshold : kInfinity;
}

}  // namespace backreel::detail::gpu::nearest
