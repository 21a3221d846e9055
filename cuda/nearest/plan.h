#pragma once

#include <algorithm>

#include "cuda/nearest/filter_params.h"
#include "cuda/runtime/gpu.h"
#include "ops/common/kernel_override.h"
#include "ops/nearest/nearest_params.h"

// Which kernels run a search, and how they divide it. Nothing here reads device memory.
namespace backreel::detail::gpu::nearest {

enum class NearestChoice { plain, tiled, portable_filter, hopper_filter };

// The tiled kernel's tile for one neighbour is this many queries by as many points.
constexpr int kDirectTile = 64;

// With no more points than this, the plain kernel takes any number of queries.
constexpr int kFewPoints = kDirectTile / 4;

// The filter counts rows in an int. With more features its threshold would let every point through.
constexpr int64_t kMaxFilteredRows = int64_t{1} << 29;
constexpr int64_t kMaxFilteredFeatures = int64_t{1} << 17;

inline bool can_filter(DType dtype, int64_t rows, int64_t features) {
  return dtype != f64 && rows <= kMaxFilteredRows && features <= kMaxFilteredFeatures;
}

// Whether the direct kernels can keep each query's best point in registers.
inline bool is_plain_nearest(const NearestParams& params) {
  return params.needed() == 1 && params.metric == MetricId::euclidean;
}

inline NearestChoice choose_nearest(const NearestParams& params, const GpuTraits& gpu, KernelChoice forced) {
  const int64_t queries = params.batch_x.rows;
  const int64_t points = params.batch_y.rows;
  // The direct kernels work in f64. The limits below were measured on an H100, which has half its f32 rate.
  const int slowdown = std::max(gpu.f32_to_f64_ratio / 2, 1);
  // Tiles would be mostly empty, or would leave most of the GPU idle.
  const bool is_tiny = points <= kFewPoints || (points <= 256 && queries * points <= 100'000 / slowdown);
  if (queries == 0 || points == 0 || forced == KernelChoice::plain ||
      (forced == KernelChoice::automatic && is_tiny)) {
    return NearestChoice::plain;
  }
  if (params.direct || !can_filter(params.dtype, std::max(queries, points), params.features)) {
    return NearestChoice::tiled;
  }
  // How many batches there are is known only on the device, but ids suggest two at least.
  const int batches = params.batch_y.ids.data != nullptr ? 2 : 1;
  const int64_t tiles = divide_up(queries, kDirectTile) * divide_up(points / batches, kDirectTile);
  // Below one wave of tiles with 150 features the filter's four more launches save little, and on data that
  // defeats it they would more than double the time.
  const bool is_large = divide_up(tiles, gpu.multiprocessors) > 150 / ((params.features * slowdown) + 8);
  // The sample's groups give no threshold for a large share of the points.
  const bool pays_off =
      is_plain_nearest(params) ? is_large : params.needed() <= points / 2 / SamplePlan::kGroupPoints;
  if (forced == KernelChoice::automatic && !pays_off) return NearestChoice::tiled;
  return gpu.compute_capability == 90 && forced != KernelChoice::portable ? NearestChoice::hopper_filter
                                                                          : NearestChoice::portable_filter;
}

// A thread is slow to finish its query, so the plain kernel's lanes win unless they take several waves.
inline bool takes_thread_per_query(const NearestParams& params, int multiprocessors) {
  const int64_t points = params.batch_y.rows;
  return !params.has_batches() && points > 2 && points <= kFewPoints &&
         params.batch_x.rows * points > 2048 * int64_t{multiprocessors};
}

// The queries are resident if that leaves room for four stages of four slices, or of all if there are fewer.
inline PipelineShape plan_pipeline(int query_tiles, int slices, int shared_bytes) {
  constexpr int kMinStages = 4;
  const int room = (shared_bytes - PipelineShape::kHeaderBytes) / kSliceBytes;
  const int beside_queries = room - (query_tiles * slices);
  const bool has_resident_queries = beside_queries >= kMinStages * std::min(slices, 4);
  const int pipeline_slices = has_resident_queries ? beside_queries : room / (1 + query_tiles);
  const int64_t stages_per_tile = divide_up(slices, pipeline_slices / kMinStages);
  const auto stage_slices = static_cast<int>(divide_up(slices, stages_per_tile));
  return {.query_tiles = query_tiles,
          .resident_slices = has_resident_queries ? slices : 0,
          .stage_slices = stage_slices,
          .stages = std::min(pipeline_slices / stage_slices, PipelineShape::kMaxStages)};
}

// The number that best fills the last wave of blocks, given each block's prologue and epilogue. Queries that
// are not resident are read again for each tile. That takes three quarters longer unless those of all running
// blocks stay in L2. More splits help there, since their blocks share queries.
inline int choose_splits(int64_t query_blocks, int64_t tiles, int slices, const PipelineShape& shape,
                         int sms) {
  constexpr int64_t kCachedBytes = 26 << 20;  // A block reaches about half of an H100's cache directly.
  const int64_t overhead_tiles = 4 + (80 / (slices + 1));
  const int64_t reread_bytes = int64_t{shape.staged_query_tiles()} * slices * kSliceBytes;
  const auto cost = [&](int splits) {
    const bool is_cached = std::min(query_blocks, divide_up(sms, splits)) * reread_bytes <= kCachedBytes;
    const int64_t split_tiles = divide_up(tiles, splits);
    return divide_up(query_blocks * splits, sms) *
           (split_tiles + (is_cached ? 0 : split_tiles * 3 / 4) + overhead_tiles);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(tiles, divide_up(8 * int64_t{sms}, query_blocks)); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

// Enough for max_candidates() and twice as many that later prove too far, within a memory budget.
inline int choose_nearest_slots(int64_t queries, int64_t points, int slices) {
  constexpr int64_t kBudgetBytes = 64 << 20;
  const int64_t slots = std::min(int64_t{3} * max_candidates(1, static_cast<int>(points), slices),
                                 kBudgetBytes / (queries * int64_t{sizeof(ScoredPoint)}));
  return FilterPlan::kSlotStep * static_cast<int>(std::clamp<int64_t>(slots / FilterPlan::kSlotStep, 1, 16));
}

inline FilterPlan plan_filter(int64_t queries, int64_t points, int slices, const GpuTraits& gpu) {
  const int64_t query_tiles = divide_up(queries, kPackedTileRows);
  const int64_t point_tiles = divide_up(points, kPackedTileRows);
  const bool is_small = query_tiles == 1 || query_tiles * point_tiles <= gpu.multiprocessors;
  const PipelineShape shape =
      plan_pipeline(is_small ? 1 : kMaxQueryTiles, slices, gpu.shared_bytes_per_block);
  return {.pipeline = shape,
          .splits = choose_splits(divide_up(query_tiles, shape.query_tiles), point_tiles, slices, shape,
                                  gpu.multiprocessors),
          .slots = choose_nearest_slots(queries, points, slices)};
}

// One neighbour needs no sample, except by inner product, where the points that score 0 must be counted.
inline bool needs_sample(const NearestParams& params) {
  return params.needed() > 1 || params.metric == MetricId::inner_product;
}

// A sample of 1/s of the points costs that much of a pass, and lets about s k points through. It sets the
// slots of `plan` too.
inline SamplePlan plan_sample(int64_t queries, int points, int needed, int slices, const GpuTraits& gpu,
                              FilterPlan& plan) {
  constexpr double kBudgetBytes = 512 << 20;
  constexpr double kMinRatio = 2;
  // Hits for each unit of s, but for one query in millions. Neighbours that share a group add a seventh.
  const double hits = 1.15 * (needed + (6 * std::sqrt(needed)) + 8);
  const double affordable = kBudgetBytes / (static_cast<double>(queries) * sizeof(ScoredPoint) * hits);
  // On an H100 a hit costs as much as this many scores.
  const double hit_cost = 600 / (slices + 1.5);
  SamplePlan sample{
      .groups = static_cast<int>(round_up(std::clamp<int64_t>(4 * int64_t{needed}, 64, kMaxFilteredRows / 4),
                                          SamplePlan::kTileGroups)),
      .balance = static_cast<float>(needed * hit_cost),
      .min_fraction = static_cast<float>(1 / std::max(affordable, kMinRatio))};
  const int size = sample.size_for(points);
  sample.splits = choose_splits(divide_up(queries, plan.pipeline.block_queries()),
                                divide_up(size, kPackedTileRows), slices, plan.pipeline, gpu.multiprocessors);
  // Clusters bring more hits, and so as many slots again where memory allows.
  const double ratio = static_cast<double>(points) / size;
  const auto slots = static_cast<int64_t>(hits * std::clamp(affordable / 2, ratio, 2 * ratio));
  plan.slots = static_cast<int>(round_up(std::min<int64_t>(slots, points), FilterPlan::kSlotStep));
  return sample;
}

}  // namespace backreel::detail::gpu::nearest
