#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/nearest/bound.h"
#include "cuda/nearest/fallback/workspace.h"
#include "cuda/nearest/packing.h"

// What the kernels of a filtered search share. All pointers are to scratch memory, or to an index's.
namespace backreel::detail::gpu::nearest {

// Rows of y, their packed positions, or tiles of those.
struct alignas(8) PointRange {
  int begin, end;

  BACKREEL_HOST_DEVICE int size() const { return end - begin; }
  BACKREEL_HOST_DEVICE PointRange split(int index, int splits) const {
    const int step = (size() + splits - 1) / splits;
    return {std::min(begin + (index * step), end), std::min(begin + ((index + 1) * step), end)};
  }
  BACKREEL_HOST_DEVICE bool is_filtered() const { return size() >= kMinFilteredPoints; }
  // Unique, since filtered batches start at least kMinFilteredPoints apart.
  BACKREEL_HOST_DEVICE int batch_index() const { return begin / kMinFilteredPoints; }
};

// How a filtered batch is packed.
struct BatchStats {
  float scale;
  float radius;     // The length of its longest packed point.
  uint32_t stride;  // Between the rows at adjacent positions, if they are shuffled.
  // For inner products: how much the f64 sums' rounding can add to a threshold, and the points that score 0.
  float slack;
  uint32_t long_points;
};

// The packed copy of y. Shuffled, a batch starts with a fair sample of itself, and rows that were adjacent,
// and so perhaps alike, lie in different tiles.
struct PackedPoints {
  int count;
  bool is_shuffled;
  BatchStats* stats;
  float* centres;       // A row of columns() for each BatchStats.
  PointRange* batches;  // For each point. Null if y has no batch ids.
  PackedRows rows;

  BACKREEL_HOST_DEVICE PointRange batch_of(int point) const {
    return batches != nullptr ? batches[point] : PointRange{0, count};
  }
  BACKREEL_HOST_DEVICE int columns() const { return rows.slices * kSliceColumns; }
  BACKREEL_HOST_DEVICE float* centre(PointRange batch) const {
    return centres + (int64_t{batch.batch_index()} * columns());
  }

  // It stays within the batch even where unsorted ids have left its stats unwritten.
  BACKREEL_HOST_DEVICE int row_at(int position, PointRange batch) const {
    if (!is_shuffled || !batch.is_filtered()) return position;
    const uint64_t steps =
        uint64_t{stats[batch.batch_index()].stride} * static_cast<uint32_t>(position - batch.begin);
    return batch.begin + static_cast<int>(steps % static_cast<uint32_t>(batch.size()));
  }
};

struct alignas(8) QueryState {
  // In place of a length, for a query that the filter leaves to the fallback.
  static constexpr float kUnpacked = -1;  // Too long, or not finite in a way that leaves points to compare.
  static constexpr float kTied = -2;      // Its distances are all the same, or NaN.
  static constexpr float kAllNan = -3;

  PointRange batch;
  float length;
  float kth_score;  // As many points as the query needs score no more than this.
  float threshold;
  int candidates;  // Exceeds the slots if any was lost.

  BACKREEL_HOST_DEVICE static QueryState at_start(PointRange batch, float length) {
    return {batch, length, kMaxThreshold, kMaxThreshold, 0};
  }
  BACKREEL_HOST_DEVICE bool is_filtered() const { return batch.is_filtered() && length >= 0; }
};

// A lane lists the points of a tile that pass together, and knows only the least of their scores. Among the
// hits for several neighbours that must count once, so all but the first have its sign flipped.
struct alignas(8) ScoredPoint {
  static constexpr int kUnlisted = -1;  // As a position: some points with no lower score were left out.

  float score;
  int position;
};

// With more the fallback is faster: a candidate costs as much as some hundreds of scores, and less in short
// rows.
BACKREEL_HOST_DEVICE int max_candidates(int needed, int batch_points, int slices) {
  return (3 * needed) + 24 + std::min(batch_points / 2048, 1024) + (256 / (slices + 1));
}

// A block of the filter takes this many packed tiles of queries, or just one.
constexpr int kMaxQueryTiles = 2;
constexpr int kMaxBlockQueries = kMaxQueryTiles * kPackedTileRows;

// The filter's shared memory: a header, the resident queries, then the stages.
struct PipelineShape {
  static constexpr int kMaxStages = 8;
  static constexpr int kHeaderBytes = 4352;  // Holds the SharedStorage.

  int query_tiles;
  int resident_slices;  // Of each query: all, or none if the queries stream through the stages too.
  int stage_slices;
  int stages;

  BACKREEL_HOST_DEVICE bool has_one_stage_tiles() const { return resident_slices == stage_slices; }
  BACKREEL_HOST_DEVICE int block_queries() const { return query_tiles * kPackedTileRows; }
  BACKREEL_HOST_DEVICE bool has_resident_queries() const { return resident_slices > 0; }
  BACKREEL_HOST_DEVICE int resident_bytes() const { return query_tiles * resident_slices * kSliceBytes; }
  BACKREEL_HOST_DEVICE int staged_query_tiles() const { return has_resident_queries() ? 0 : query_tiles; }
  BACKREEL_HOST_DEVICE int stage_bytes() const {
    return (1 + staged_query_tiles()) * stage_slices * kSliceBytes;
  }
  BACKREEL_HOST_DEVICE int shared_bytes() const {
    return kHeaderBytes + resident_bytes() + (stages * stage_bytes());
  }
};

struct FilterPlan {
  static constexpr int kSlotStep = 16;

  PipelineShape pipeline;
  int splits;  // Blocks that have the same queries and divide their points.
  // Whether the last chunk but one holds no feature, and has a place of its own in each stage. It is then
  // zeroed there once, and not read.
  bool skips_zeros = false;
  int slots;  // For each query's candidates: a multiple of kSlotStep.
};

// A search for several neighbours first scores a sample of each batch, in groups, and keeps each group's
// least.
struct SamplePlan {
  static constexpr int kTileGroups = 16;
  static constexpr int kGroupPoints = kPackedTileRows / kTileGroups;

  int groups = 0;  // For each query: a multiple of kTileGroups, or 0 if there is no sample.
  int splits = 0;
  float balance = 0;       // The best sample of n points has about sqrt(n * balance).
  float min_fraction = 0;  // A smaller one would let more points pass than the slots hold.

  BACKREEL_HOST_DEVICE int size_for(int points) const {
    const auto all = static_cast<float>(points);
    const float size = fmaxf(fast_sqrt(all * balance), all * min_fraction);
    return std::min(std::max(static_cast<int>(fminf(size, all)), groups * kGroupPoints), points);
  }
};

struct FilterParams {
  int query_count;
  int needed;  // Of the best points, for each query.
  MetricId metric;
  FilterPlan plan;
  SamplePlan sample;
  ErrorBound bound;
  PackedPoints points;
  PackedRows packed_x;
  bool keeps_queries;  // They are packed already, and the batches' centres and scales stay.
  QueryState* queries;
  // [query_count, plan.slots] if there is a sample, and otherwise transposed. The sample's minima come before
  // them in the same memory, and the fallback's lists after.
  ScoredPoint* candidates;
  Fallback fallback;

  BACKREEL_HOST_DEVICE bool has_sample() const { return sample.groups > 0; }
  BACKREEL_HOST_DEVICE const BatchStats& stats_of(PointRange batch) const {
    return points.stats[batch.batch_index()];
  }
  // Unsigned, the product is one instruction.
  BACKREEL_HOST_DEVICE ScoredPoint& transposed_candidate(int query, int slot) const {
    return candidates[(uint64_t{static_cast<uint32_t>(slot)} * static_cast<uint32_t>(query_count)) + query];
  }
  BACKREEL_HOST_DEVICE ScoredPoint* candidates_of(int query) const {
    return candidates + (int64_t{query} * plan.slots);
  }
  // The bits of scores, which order as they do.
  BACKREEL_HOST_DEVICE int* minima_of(int query) const {
    return reinterpret_cast<int*>(candidates) + (int64_t{query} * sample.groups);
  }

  // Whether the query's neighbours are sure to score under its threshold.
  BACKREEL_HOST_DEVICE bool is_bounded(const QueryState& query) const {
    return query.is_filtered() &&
           (metric == MetricId::inner_product ? query.kth_score < kMaxThreshold
                                              : bound.rules_out_excluded(query.kth_score, query.length));
  }
};

}  // namespace backreel::detail::gpu::nearest
