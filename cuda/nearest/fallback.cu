#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/fallback/duplicates.cuh"
#include "cuda/nearest/fallback/groups.cuh"
#include "cuda/nearest/fallback/members.cuh"
#include "cuda/nearest/fallback/sweep.cuh"
#include "cuda/nearest/launchers.h"

// The last step of a filtered search takes the queries that the filter could not decide. Only the GPU knows
// if there are any, and most often there are none, so all its phases are one kernel that can return at once.
namespace backreel::detail::gpu::nearest {
namespace {

enum Phase { kClear, kLabel, kCount, kPlace, kSort, kLead, kMark, kSweep, kPhases };

// A tied query's neighbours are its first points whose distances are not NaN. A warp takes each.
template <class T>
__device__ void answer_tied(const NearestParams& params, const FilterParams& filter, Share share) {
  constexpr int kWarps = kBlockThreads / kWarpThreads;
  __shared__ NeighbourList lists[kWarps];
  NeighbourList& list = lists[warp_index()];
  const TileLists& plan = filter.fallback.lists;
  share.for_each<kWarpThreads>(filter.fallback.counts->tied, [&](int i) {
    const int query = filter.fallback.listed[filter.query_count - 1 - i];
    const QueryState state = filter.queries[query];
    list.start(plan.items + (int64_t{(share.index * kWarps) + warp_index()} * plan.capacity),
               kept_neighbours(params));
    const auto step = static_cast<int>(round_up(filter.needed, kWarpThreads));
    for (int first = state.batch.begin; first < state.batch.end && is_nan(list.kth().distance);
         first += step) {
      offer_rows<T>(
          params, query, min(step, state.batch.end - first), [&](int64_t j) { return first + j; }, list);
      if (state.length == QueryState::kAllNan) break;
    }
    list.answer(params, query);
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    search_undecided(const __grid_constant__ NearestParams params,
                     const __grid_constant__ FilterParams filter) {
  __shared__ union {
    LeaderTile leaders;
    Sweep sweep;
  } shared;
  pdl_sync();
  const Fallback& fallback = filter.fallback;
  const int hard = fallback.counts->hard;
  if (hard == 0 && fallback.counts->tied == 0) return;
  // A long row takes four lanes, so that a warp reads whole cache lines.
  const bool has_short_rows = filter.packed_x.slices == 1;
  run_phases(fallback, hard > 0 ? kPhases : 1, [&](int phase, Share share) {
    // The lists overwrite the candidates, which are needed until the groups are counted.
    if (phase == (hard > 0 ? kPlace : kClear)) answer_tied<T>(params, filter, share);
    if (hard == 0) return;
    switch (phase) {
      case kClear:
        clear_groups(filter, share);
        clear_members(filter, share);
        return probe_for_copies<T>(params, filter, share);
      case kLabel:
        if (fallback.counts->has_copies != 0) clear_duplicates(filter, share);
        return label_points(filter, share);
      case kCount:
        count_groups(filter, share);
        if (fallback.counts->has_copies == 0) return;
        return has_short_rows ? hash_rows<1, T>(params, filter, share)
                              : hash_rows<4, T>(params, filter, share);
      case kPlace:
        place_groups(filter, share);
        if (fallback.counts->has_copies == 0) return;
        return has_short_rows ? find_originals<1, T>(params, filter, share)
                              : find_originals<4, T>(params, filter, share);
      case kSort: sort_queries(filter, share); return find_cutoffs(filter, share);
      case kLead: choose_leaders(filter, share); return mark_alive(filter, share);
      case kMark: return mark_members(filter, share, shared.leaders);
      default:
        TileWork::for_each(fallback.lists, share.index, hard, [&](const TileWork& work) {
          shared.sweep.template search<T>(params, filter, work);
        });
    }
  });
}

}  // namespace

void launch_fallback(Gpu device, const NearestParams& params, const FilterParams& filter) {
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = filter.fallback.shares, .pdl = true}, search_undecided<T>, params, filter);
  });
}

}  // namespace backreel::detail::gpu::nearest
