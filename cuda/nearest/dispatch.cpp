#include "cuda/nearest/launchers.h"
#include "cuda/nearest/plan.h"
#include "cuda/nearest/workspace.h"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail {
namespace {

using namespace gpu;
using namespace gpu::nearest;

FilterParams plan_search(const NearestParams& params, const GpuTraits& gpu) {
  const auto queries = static_cast<int>(params.batch_x.rows);
  const auto points = static_cast<int>(params.batch_y.rows);
  FilterParams filter{};
  filter.query_count = queries;
  filter.needed = kept_neighbours(params) + (params.exclude_self ? 1 : 0);
  filter.metric = params.metric;
  filter.packed_x.slices = static_cast<int>(packed_slices(params.features));
  filter.plan = plan_filter(queries, points, filter.packed_x.slices, gpu);
  filter.plan.skips_zeros = filter.plan.pipeline.has_one_stage_tiles() && filter.packed_x.slices > 1 &&
                            params.features <= int64_t{filter.packed_x.slices - 1} * kSliceColumns;
  if (needs_sample(params)) {
    filter.sample = plan_sample(queries, points, filter.needed, filter.packed_x.slices, gpu, filter.plan);
  }
  filter.bound = ErrorBound::for_features(params.features, params.metric);
  filter.bound.rounding *= kernel_override.bound_scale;
  filter.bound.accumulation *= kernel_override.bound_scale;
  filter.fallback.shares = 2 * gpu.multiprocessors;
  filter.fallback.max_spared = kernel_override.force_fallback ? 0 : (2 << 20) / filter.packed_x.slices;
  // Few of the points are members.
  filter.fallback.lists = TileLists::plan(params, filter.fallback.shares, 16 * TileLists::kPoints);
  return filter;
}

void search_with_filter(Gpu device, const NearestParams& params, LaunchFilter& launch_filter) {
  GpuTraits gpu = traits_of(device);
  gpu.multiprocessors = planned_multiprocessors(device);
  FilterParams filter = plan_search(params, gpu);
  const bool is_prepared = params.prepared != nullptr;
  const int64_t point_bytes = is_prepared ? 0 : place_points(params, nullptr, filter.points);
  if (is_prepared) place_points(params, const_cast<void*>(params.prepared), filter.points);
  const int64_t bytes = point_bytes + place_search(nullptr, filter);
  const Scratch<char> scratch(device, params.series == nullptr ? bytes : 0);
  char* workspace =
      params.series == nullptr ? scratch.data() : static_cast<char*>(params.series->workspace(bytes));
  if (!is_prepared) place_points(params, workspace, filter.points);
  place_search(workspace + point_bytes, filter);
  filter.points.is_shuffled = is_prepared || filter.has_sample();
  filter.keeps_queries = params.series != nullptr && params.series->keeps_queries;
  filter.fallback.lists.arrivals = counters_of(device).arrivals;

  if (!is_prepared && !filter.keeps_queries) launch_preprocess(device, params, filter);
  launch_pack(device, params, filter);
  if (filter.has_sample()) {
    launch_filter(device, filter, FilterPass::minima);
    launch_thresholds(device, filter);
    launch_filter(device, filter, FilterPass::hits);
    launch_refine_several(device, params, filter);
  } else {
    launch_filter(device, filter, FilterPass::nearest);
    launch_refine_nearest(device, params, filter);
  }
  launch_fallback(device, params, filter);
  if (kernel_override.inspect != nullptr) kernel_override.inspect(&filter);
}

}  // namespace

void NearestParams::run(Gpu device) const {
  switch (choose_nearest(*this, traits_of(device), kernel_override.choice)) {
    case NearestChoice::plain: return launch_plain_nearest(device, *this);
    case NearestChoice::tiled: return launch_tiled_nearest(device, *this);
    case NearestChoice::hopper_filter:
#if BACKREEL_WITH_SM90
      return search_with_filter(device, *this, launch_hopper_filter);
#endif
    case NearestChoice::portable_filter: return search_with_filter(device, *this, launch_portable_filter);
  }
}

// The first two steps of a search with no queries.
void PrepareParams::run(Gpu device) const {
  if (points < kMinFilteredPoints || !can_filter(dtype, points, features)) return;
  NearestParams params{};
  params.dtype = dtype;
  params.y = y;
  params.features = features;
  params.batch_y.rows = points;
  params.metric = metric;
  FilterParams filter{};
  filter.metric = metric;
  place_points(params, allocate(place_points(params, nullptr, filter.points)), filter.points);
  filter.points.is_shuffled = true;
  launch_preprocess(device, params, filter);
  launch_pack(device, params, filter);
}

}  // namespace backreel::detail
