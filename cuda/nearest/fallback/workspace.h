#pragma once

#include <cstdint>

#include "cuda/nearest/lists_plan.h"
#include "cuda/nearest/packing.h"

// The scratch memory of the fallback, which most searches never touch beyond its counts.
namespace backreel::detail::gpu::nearest {

struct FallbackCounts {
  int hard;       // Queries that the filter could not decide.
  int tied;       // Queries that are equally far from every point, or from every finite one.
  int max_batch;  // The most points that a hard query has.
  int leaders, heavy_rows;
  int has_copies;              // Whether some hard query's candidates look alike.
  int spared_candidates;       // Of the queries that had too many, and were refined.
  unsigned started, finished;  // Shares of phases.
};

// Looks for the candidates of the hard queries from sorted rank `first` to `last`.
struct Leader {
  int query, first, last;
};

struct Fallback {
  // A hard query is grouped by this many of its candidates.
  static constexpr int kLabelledSlots = 32;

  int shares;      // That each phase is cut into.
  int max_spared;  // As many candidates as take as long to refine as the fallback does to start.
  FallbackCounts* counts;
  int* listed;  // The hard queries from the front, and the tied ones from the back.

  // Grouping. A group is named by the packed position of a point.
  int* labels;         // For each position.
  int* group_sizes;    // For each position.
  int* group_starts;   // For each position, among the sorted queries.
  int* share_sizes;    // The sum of each share's group_sizes.
  int* group_of;       // For each query.
  int* rank_in_group;  // For each query.
  int* sorted;
  Leader* leaders;

  // Duplicates.
  uint32_t* tags;   // A hash table of twice as many slots as points.
  int* first_rows;  // For each of its slots.
  int* originals;   // For each row: its slot, and later the first row that equals it.
  int* copies;      // Of each original.
  int* heavy_rows;  // The originals with many copies.
  int* cutoffs;     // For each original, the last row at which a copy may still be a neighbour.
  uint32_t* alive;  // A bit for each position that is before its cutoff.

  // For runs of sorted queries, a bit for each position that one of them may choose.
  uint32_t* members;
  int64_t member_words;  // Besides a word for every 32 points.

  TileLists lists;

  // Of a bitmap of this many points, in whole packed tiles.
  BACKREEL_HOST_DEVICE static int words_for(int64_t points) {
    return static_cast<int>(round_up(points, kPackedTileRows) / 32);
  }
};

}  // namespace backreel::detail::gpu::nearest
