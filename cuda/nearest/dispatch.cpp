#include "cuda/nearest/launchers.h"
#include "cuda/nearest/plan.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail {
namespace {

using namespace gpu;
using namespace gpu::nearest;

void search_with_filter(Gpu device, const NearestParams& params,
                        void (*launch_filter)(Gpu, const FilterParams&)) {
  const int64_t queries = params.batch_x.rows;
  const int64_t points = params.batch_y.rows;
  const auto slices = static_cast<int>(packed_slices(params.features));
  GpuTraits gpu = traits_of(device);
  gpu.multiprocessors = kernel_override.multiprocessors.value_or(gpu.multiprocessors);
  const FilterPlan plan = plan_filter(queries, points, slices, gpu);
  ErrorBound bound = ErrorBound::for_features(params.features);
  bound.rounding *= kernel_override.bound_scale;
  bound.accumulation *= kernel_override.bound_scale;

  const bool has_batches = params.batch_y.ids.data != nullptr;
  const int64_t max_batches = has_batches ? divide_up(points, kMinFilteredPoints) : 1;
  const int64_t tile_bytes = int64_t{slices} * kSliceBytes;
  const Scratch<BatchStats> stats(device, max_batches);
  const Scratch<float> centres(device, max_batches * slices * kSliceColumns);
  const Scratch<int> point_batches(device, has_batches ? points : 0);
  const Scratch<char> packed_x(device, divide_up(queries, kMaxBlockQueries) * kMaxQueryTiles * tile_bytes);
  const Scratch<char> packed_y(device, divide_up(points, kPackedTileRows) * tile_bytes);
  const Scratch<QueryState> states(device, queries);
  const Scratch<ScoredPoint> candidates(device, queries * plan.slots);
  const Scratch<uint32_t> bitmap(device, divide_up(queries, 32));
  const Scratch<int> counts(device, 1 + divide_up(queries, Fallback::kSectionQueries));
  const Scratch<Fallback::Tile> tiles(device, divide_up(queries, Fallback::kTileQueries));
  const FilterParams filter{.query_count = static_cast<int>(queries),
                            .point_count = static_cast<int>(points),
                            .plan = plan,
                            .bound = bound,
                            .stats = stats.data(),
                            .centres = centres.data(),
                            .point_batches = has_batches ? point_batches.data() : nullptr,
                            .packed_x = {packed_x.data(), slices},
                            .packed_y = {packed_y.data(), slices},
                            .queries = states.data(),
                            .candidates = candidates.data(),
                            .fallback = {.bitmap = bitmap.data(),
                                         .section_counts = counts.data() + 1,
                                         .tiles = tiles.data(),
                                         .tile_count = counts.data()}};

  launch_preprocess(device, params, filter);
  launch_pack(device, params, filter);
  launch_filter(device, filter);
  launch_refine(device, params, filter);
  launch_tiled_nearest(device, params, filter.fallback);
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

}  // namespace backreel::detail
