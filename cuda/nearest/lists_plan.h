#pragma once

#include <algorithm>

#include "ops/nearest/nearest_params.h"

// The sizes of the lists in which a search for several neighbours keeps its best so far.
namespace backreel::detail::gpu::nearest {

// How many neighbours a query can have.
BACKREEL_HOST_DEVICE int kept_neighbours(const NearestParams& params) {
  return static_cast<int>(Range{1, params.k}.clamp(params.batch_y.rows));
}

// A list that grows past this is sorted, and cut to the best k.
BACKREEL_HOST_DEVICE int list_limit(int k) { return (2 * k) + 32; }

// For blocks that take a tile of queries at a time. Where tiles are few, each tile's points are split over
// several blocks, and the last of them to finish merges their lists.
struct TileLists {
  static constexpr int kQueries = 32;
  static constexpr int kPoints = 128;

  int blocks;
  int capacity;
  int count;
  int max_splits;
  Neighbour* items;    // [count, capacity]
  unsigned* arrivals;  // For each tile.

  // A split is worth its merging if it has some more points than `split_points`.
  static TileLists plan(const NearestParams& params, int blocks, int split_points) {
    constexpr int64_t kBudgetBytes = 64 << 20;
    const int k = kept_neighbours(params);
    const int64_t queries = params.batch_x.rows;
    // The room beyond the limit lets estimates pile up before they are narrowed, and tie after it.
    const int capacity = list_limit(k) + (3 * kPoints);
    const int64_t splits =
        std::clamp<int64_t>(params.batch_y.rows / ((8 * int64_t{k}) + split_points), 1, blocks);
    const int64_t affordable =
        std::min(queries * splits, kBudgetBytes / (capacity * int64_t{sizeof(Neighbour)}));
    const int64_t count = std::min(std::max(queries, affordable), int64_t{blocks} * kQueries);
    return {blocks, capacity, static_cast<int>(count), static_cast<int>(splits), nullptr, nullptr};
  }

  int64_t total_items() const { return int64_t{count} * capacity; }

  BACKREEL_HOST_DEVICE int splits_for(int64_t queries) const {
    const int64_t fit = std::min(blocks / divide_up(queries, kQueries), count / queries);
    return static_cast<int>(Range{1, max_splits}.clamp(fit));
  }
};

}  // namespace backreel::detail::gpu::nearest
