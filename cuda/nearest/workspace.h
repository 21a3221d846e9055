#pragma once

#include <algorithm>

#include "cuda/nearest/filter_params.h"

// Where a filtered search's arrays lie in two blocks of memory: the packed points, which an index keeps, and
// the rest. Each function returns the size of its block, and with a null block that is all that it is good
// for.
namespace backreel::detail::gpu::nearest {

class Layout {
 public:
  explicit Layout(void* block) : block_(static_cast<char*>(block)) {}

  // An empty array is null.
  template <class T>
  void place(T*& array, int64_t count) {
    array = block_ != nullptr && count > 0 ? reinterpret_cast<T*>(block_ + bytes_) : nullptr;
    bytes_ += round_up(count * int64_t{sizeof(T)}, 256);
  }
  int64_t bytes() const { return bytes_; }

 private:
  char* block_;
  int64_t bytes_ = 0;
};

inline int64_t place_points(const NearestParams& params, void* block, PackedPoints& points) {
  const int64_t count = params.batch_y.rows;
  const bool has_batches = params.batch_y.ids.data != nullptr;
  const int64_t max_batches = has_batches ? divide_up(count, kMinFilteredPoints) : 1;
  points.count = static_cast<int>(count);
  points.rows.slices = static_cast<int>(packed_slices(params.features));
  Layout layout(block);
  layout.place(points.stats, max_batches);
  layout.place(points.centres, max_batches * points.columns());
  layout.place(points.batches, has_batches ? count : 0);
  layout.place(points.rows.bytes, divide_up(count, kPackedTileRows) * points.rows.slices * kSliceBytes);
  return layout.bytes();
}

inline void place_fallback(Layout& layout, int64_t queries, int64_t points, Fallback& fallback) {
  constexpr int64_t kMaxMemberWords = 4 << 20;
  layout.place(fallback.share_sizes, fallback.shares);
  layout.place(fallback.leaders, queries);
  for (int** array : {&fallback.listed, &fallback.group_of, &fallback.rank_in_group, &fallback.sorted}) {
    layout.place(*array, queries);
  }
  for (int** array : {&fallback.labels, &fallback.group_sizes, &fallback.group_starts, &fallback.originals,
                      &fallback.copies, &fallback.heavy_rows, &fallback.cutoffs}) {
    layout.place(*array, points);
  }
  layout.place(fallback.tags, 2 * points);
  layout.place(fallback.first_rows, 2 * points);
  const int64_t row_words = Fallback::words_for(points);
  layout.place(fallback.alive, row_words);
  fallback.member_words =
      std::max(std::min(divide_up(queries, TileLists::kQueries) * row_words, kMaxMemberWords), row_words);
  layout.place(fallback.members, fallback.member_words + row_words);
}

// The plans and the points must be set.
inline int64_t place_search(void* block, FilterParams& filter) {
  const int64_t queries = filter.query_count;
  Layout layout(block);
  // What every search touches comes first, on few pages.
  layout.place(filter.fallback.counts, 1);
  layout.place(filter.queries, queries);
  layout.place(filter.packed_x.bytes,
               divide_up(queries, kMaxBlockQueries) * kMaxQueryTiles * filter.packed_x.slices * kSliceBytes);
  layout.place(filter.candidates, std::max(queries * std::max(filter.plan.slots, filter.sample.groups / 2),
                                           2 * filter.fallback.lists.total_items()));
  static_assert(sizeof(Neighbour) == 2 * sizeof(ScoredPoint) && sizeof(ScoredPoint) == 2 * sizeof(int));
  filter.fallback.lists.items = reinterpret_cast<Neighbour*>(filter.candidates);
  place_fallback(layout, queries, filter.points.count, filter.fallback);
  return layout.bytes();
}

}  // namespace backreel::detail::gpu::nearest
