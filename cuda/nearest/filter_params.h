#pragma once

#include <cstdint>

#include "cuda/nearest/bound.h"
#include "cuda/nearest/packing.h"

// What the kernels of a filtered search hand each other. All pointers are to scratch memory.
namespace backreel::detail::gpu::search {

// How a batch is packed. Filtered batches start kMinFilteredPoints apart or more, which numbers the frames.
struct Frame {
  float scale;
  float radius;  // The length of its longest packed point.

  BACKREEL_HOST_DEVICE static int of_batch_at(int first_point) { return first_point / kMinFilteredPoints; }
};
constexpr int kNoFrame = -1;

struct alignas(8) QueryState {
  int first_point, end_point;  // Its batch, or an empty range if it is too long to pack.
  float length;
  float least_score, bar;
  int candidates;  // More than there are slots if any was lost.

  BACKREEL_HOST_DEVICE int points() const { return end_point - first_point; }
  BACKREEL_HOST_DEVICE bool is_filtered() const { return points() >= kMinFilteredPoints; }
};

struct alignas(8) ScoredPoint {
  float score;  // No more than the point's own.
  int point;
};

// Of a query's candidates. One costs many times as much as a distance in the direct kernel.
BACKREEL_HOST_DEVICE int64_t most_worth_measuring(int64_t batch_points) { return 8 + (batch_points / 32); }

// The queries that the direct kernel must search. They are counted by section, and each section's are taken
// in order, a tile at a time, so that a tile spans few batches.
struct Leftovers {
  static constexpr int kTileQueries = 64;
  static constexpr int kSectionQueries = 8192;
  struct Tile {
    int section, rank;
  };

  uint32_t* marks;  // A bit for each query.
  int* section_counts;
  Tile* tiles;
  int* tile_count;
};

// A block of the filter takes so many packed tiles of queries, or just one.
constexpr int kMaxQueryTiles = 2;
constexpr int kMaxBlockQueries = kMaxQueryTiles * kPackedTileRows;

// How the filter's shared memory is used.
struct RingShape {
  static constexpr int kMaxStages = 8;
  static constexpr int kHeaderBytes = 4352;

  int query_tiles;
  int kept_slices;  // Of the queries: all, or none if they must pass through the stages too.
  int stage_slices;
  int stages;

  BACKREEL_HOST_DEVICE int block_queries() const { return query_tiles * kPackedTileRows; }
  BACKREEL_HOST_DEVICE bool keeps_queries() const { return kept_slices > 0; }
  BACKREEL_HOST_DEVICE int kept_bytes() const { return query_tiles * kept_slices * kSliceBytes; }
  BACKREEL_HOST_DEVICE int staged_query_tiles() const { return keeps_queries() ? 0 : query_tiles; }
  BACKREEL_HOST_DEVICE int stage_bytes() const {
    return (1 + staged_query_tiles()) * stage_slices * kSliceBytes;
  }
  BACKREEL_HOST_DEVICE int shared_bytes() const {
    return kHeaderBytes + kept_bytes() + (stages * stage_bytes());
  }
};

struct FilterPlan {
  static constexpr int kSlotStep = 16;

  RingShape ring;
  int pieces;  // So many blocks share the points of the same queries.
  int slots;   // For each query's candidates: a multiple of kSlotStep.
};

struct FilterJob {
  int query_count, point_count;
  FilterPlan plan;
  ErrorBound bound;
  Frame* frames;
  float* centres;     // A row of packed_x.slices * kSliceColumns for each frame.
  int* point_frames;  // Null if y has no batch ids.
  PackedRows packed_x, packed_y;
  QueryState* queries;
  ScoredPoint* candidates;  // [plan.slots, query_count]
  Leftovers leftovers;

  BACKREEL_HOST_DEVICE int frame_of_point(int point) const {
    if (point_frames != nullptr) return point_frames[point];
    return point_count >= kMinFilteredPoints ? 0 : kNoFrame;
  }
  BACKREEL_HOST_DEVICE int columns() const { return packed_x.slices * kSliceColumns; }
  BACKREEL_HOST_DEVICE float* centre(int frame) const { return centres + (int64_t{frame} * columns()); }
  BACKREEL_HOST_DEVICE ScoredPoint& candidate(int query, int slot) const {
    return candidates[(int64_t{slot} * query_count) + query];
  }
};

}  // namespace backreel::detail::gpu::search
