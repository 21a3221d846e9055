#pragma once

#include <cstdint>

#include "cuda/nearest/bound.h"
#include "cuda/nearest/packing.h"

// What the five kernels of a filtered search share. All pointers are to scratch memory.
namespace backreel::detail::gpu::nearest {

// How a filtered batch is packed.
struct BatchStats {
  float scale;
  float radius;  // The length of its longest packed point.

  // Unique, since filtered batches start at least kMinFilteredPoints apart.
  BACKREEL_HOST_DEVICE static int index(int first_point) { return first_point / kMinFilteredPoints; }
};
constexpr int kUnfiltered = -1;

struct alignas(8) QueryState {
  int first_point, end_point;  // Its batch, or an empty range if it is too long to pack.
  float length;
  float min_score, threshold;
  int candidates;  // Exceeds the slots if any was lost.

  BACKREEL_HOST_DEVICE int points() const { return end_point - first_point; }
  BACKREEL_HOST_DEVICE bool is_filtered() const { return points() >= kMinFilteredPoints; }
};

struct alignas(8) ScoredPoint {
  float score;  // A lower bound on the point's score.
  int point;
};

// With more, the fallback is faster: a candidate costs many times as much as a distance in the tiled kernel.
BACKREEL_HOST_DEVICE int64_t max_candidates(int64_t batch_points) { return 8 + (batch_points / 32); }

// The queries that the filter could not decide, for the tiled kernel. They are counted by section, and each
// section's are cut into tiles in query order, so that a tile spans few batches.
struct Fallback {
  static constexpr int kTileQueries = 64;
  static constexpr int kSectionQueries = 8192;
  struct Tile {
    int section, rank;  // The rank of its first query among the section's.
  };

  uint32_t* bitmap;  // A bit for each query.
  int* section_counts;
  Tile* tiles;
  int* tile_count;
};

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
  int slots;   // For each query's candidates: a multiple of kSlotStep.
};

struct FilterParams {
  int query_count, point_count;
  FilterPlan plan;
  ErrorBound bound;
  BatchStats* stats;
  float* centres;      // A row of columns() for each BatchStats.
  int* point_batches;  // Each point's BatchStats::index, or kUnfiltered. Null if y has no batch ids.
  PackedRows packed_x, packed_y;
  QueryState* queries;
  ScoredPoint* candidates;  // [plan.slots, query_count]
  Fallback fallback;

  BACKREEL_HOST_DEVICE int batch_of_point(int point) const {
    if (point_batches != nullptr) return point_batches[point];
    return point_count >= kMinFilteredPoints ? 0 : kUnfiltered;
  }
  BACKREEL_HOST_DEVICE int columns() const { return packed_x.slices * kSliceColumns; }
  BACKREEL_HOST_DEVICE float* centre(int batch) const { return centres + (int64_t{batch} * columns()); }
  BACKREEL_HOST_DEVICE ScoredPoint& candidate(int query, int slot) const {
    return candidates[(int64_t{slot} * query_count) + query];
  }
};

}  // namespace backreel::detail::gpu::nearest
