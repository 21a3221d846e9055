#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

#include "core/util/fork.h"

namespace backreel::detail::cpu {

// Huge pages are quicker to touch for the first time and to stream through.
inline constexpr size_t kHugePage = size_t{2} << 20U;
void advise_huge_pages(void* block, size_t bytes);

// Packs blocks that are too small for huge pages of their own, such as a small model's weights, into shared
// ones. A block's memory goes back to the system with it, and a region's addresses once it is empty.
class HugePageHeap {
 public:
  static constexpr size_t kRegionBytes = 16 * kHugePage;

  // For 1 to kRegionBytes bytes. Null when out of memory.
  void* take(size_t bytes);
  // False if the block is not from here.
  bool give_back(void* block) noexcept;

 private:
  struct Span {
    size_t bytes;
    bool is_free;
  };
  using Spans = std::map<char*, Span>;

  void add_region();
  void join_with_next(Spans::iterator span) noexcept;

  ForkSafeMutex mutex_;
  Spans spans_;                              // They cover all the regions.
  std::set<std::pair<size_t, char*>> free_;  // By size, for the best fit.
};

}  // namespace backreel::detail::cpu
