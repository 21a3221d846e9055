#include "core/cpu/huge_page_heap.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace backreel::detail::cpu {
namespace {

// Whole pages, so that what is left between blocks is of some use.
constexpr size_t kGrain = 4096;

char* page_below(char* address) { return address - (reinterpret_cast<uintptr_t>(address) % kHugePage); }
char* page_above(char* address) { return page_below(address + kHugePage - 1); }

}  // namespace

void advise_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
}

void* HugePageHeap::take(size_t bytes) try {
  bytes = (bytes + kGrain - 1) / kGrain * kGrain;
  const std::scoped_lock lock(mutex_);
  if (free_.empty() || free_.rbegin()->first < bytes) add_region();
  const auto best = free_.lower_bound({bytes, nullptr});
  const auto [size, block] = *best;
  // The only step that can fail comes first.
  if (size > bytes) spans_[block + bytes] = {size - bytes, true};
  spans_[block] = {bytes, false};
  auto rest = free_.extract(best);
  rest.value() = {size - bytes, block + bytes};
  if (size > bytes) free_.insert(std::move(rest));
  return block;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool HugePageHeap::give_back(void* block) noexcept {
  const std::scoped_lock lock(mutex_);
  auto span = spans_.find(static_cast<char*>(block));
  if (span == spans_.end()) return false;
  madvise(block, span->second.bytes, MADV_DONTNEED);
  span->second.is_free = true;
  join_with_next(span);
  if (span != spans_.begin()) join_with_next(std::prev(span));
  span = std::prev(spans_.upper_bound(static_cast<char*>(block)));

  const auto [first, bytes] = std::pair{span->first, span->second.bytes};
  if (bytes >= kRegionBytes && bytes % kHugePage == 0 && page_below(first) == first) {
    munmap(first, bytes);
    spans_.erase(span);
    return true;
  }
  try {
    free_.emplace(bytes, first);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is listed when a neighbour is freed.
  }
  return true;
}

void HugePageHeap::add_region() {
  void* const mapped =
      mmap(nullptr, kRegionBytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  char* const region = page_above(static_cast<char*>(mapped));
  const size_t before = region - static_cast<char*>(mapped);
  if (before > 0) munmap(mapped, before);
  munmap(region + kRegionBytes, kHugePage - before);
  advise_huge_pages(region, kRegionBytes);
  spans_[region] = {kRegionBytes, true};
  free_.emplace(kRegionBytes, region);
}

// If both are free and they touch. The result is not listed in free_.
void HugePageHeap::join_with_next(Spans::iterator span) noexcept {
  const auto next = spans_.find(span->first + span->second.bytes);
  if (next == spans_.end() || !span->second.is_free || !next->second.is_free) return;
  for (const auto& part : {span, next}) free_.erase({part->second.bytes, part->first});
  span->second.bytes += next->second.bytes;
  spans_.erase(next);
}

}  // namespace backreel::detail::cpu
