#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "core/cpu/parallel.h"
#include "ops/topk/sort_params.h"

namespace backreel::detail {
namespace {

// Keys with their positions.
using Items = std::vector<std::pair<uint64_t, int64_t>>;

// A radix sort from the least significant digit, except for rows too short to repay its histograms.
void sort_items(Items& items, Items& spare, int key_bits) {
  constexpr int kDigitBits = 8;
  if (std::ssize(items) < key_bits) {
    std::ranges::sort(items);
    return;
  }
  spare.resize(items.size());
  for (int shift = 0; shift < key_bits; shift += kDigitBits) {
    std::array<size_t, 1U << kDigitBits> slots{};
    const auto digit = [&](uint64_t key) { return (key >> shift) % slots.size(); };
    for (const auto& item : items) ++slots[digit(item.first)];
    if (slots[digit(items[0].first)] == items.size()) continue;
    std::exclusive_scan(slots.begin(), slots.end(), slots.begin(), size_t{0});
    for (const auto& item : items) spare[slots[digit(item.first)]++] = item;
    items.swap(spare);
  }
}

}  // namespace

void SortParams::run(Cpu /*cpu*/) const {
  cpu::parallel_for(rows, cpu::grain_for(8 * length), [&](int64_t begin, int64_t end) {
    Items items(length);
    Items spare;
    for (int64_t first = begin * length; first < end * length; first += length) {
      visit_number(dtype, [&]<class T>() {
        for (int64_t i = 0; i < length; ++i) items[i] = {key_at<T>(first + i), i};
      });
      sort_items(items, spare, key_bits());
      for (int64_t i = 0; i < length; ++i) indices[first + i] = items[i].second;
    }
  });
}

}  // namespace backreel::detail
