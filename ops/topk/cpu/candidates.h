#pragma once

#include <span>

#include "core/kernels/host_device.h"
#include "ops/topk/cpu/quickselect.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// The keys that have passed a row's filter, with their positions, in order of position.
template <class Key>
struct Candidates {
  Key* keys;
  Key* positions;  // To be read as unsigned.
  Key* work;
  int64_t count = 0;

  // Each array has room for `max` keys and their padding, in whole cache lines.
  static int64_t array_size(int64_t max) { return round_up(max + (2 * kLanes<Key>), 16); }
  static int64_t bytes(int64_t max) { return 3 * array_size(max) * static_cast<int64_t>(sizeof(Key)); }

  Candidates(void* memory, int64_t max)
      : keys(static_cast<Key*>(memory)),
        positions(keys + array_size(max)),
        work(positions + array_size(max)) {}

  // Keeps the best k, for k >= 1, and returns the worst key kept.
  Key keep_best(int64_t k) {
    pad(keys, count);
    const Key worst = quickselect(keys, count, k, work);
    keep_at_least(worst);
    if (count > k) drop_last_ties(worst, k);
    return worst;
  }

  // The positions, best first. The arrays need room for twice the count, and are left out of order.
  const Key* sorted_positions() {
    constexpr int64_t kMaxRanked = 32 * kLanes<int32_t>;  // Wider keys slow both sorts alike.
    return count <= kMaxRanked ? rank_sort() : radix_sort();
  }

 private:
  void keep_at_least(Key threshold) {
    const Candidates all = *this;  // A copy, which the stores cannot alias.
    int64_t kept = 0;
    for (int64_t i = 0; i < all.count; i += kLanes<Key>) {
      const Vector<Key> batch = load(all.keys + i);
      const auto staying = Lanes<Key>::at_least(batch, broadcast(threshold));
      staying.compress_store(load(all.positions + i), all.positions + kept);
      staying.compress_store(batch, all.keys + kept);
      kept += staying.count();
    }
    count = kept;
  }

  void drop_last_ties(Key worst, int64_t k) {
    for (int64_t i = count - 1, surplus = count - k; surplus > 0; --i) {
      const bool is_tie = keys[i] == worst;
      keys[i] -= is_tie ? 1 : 0;
      surplus -= is_tie ? 1 : 0;
    }
    pad(keys, count);
    keep_at_least(worst);
  }

  const Key* rank_sort() {
    pad(keys, count);
    std::fill_n(work + count, count, 0);
    Key* earlier_ties = work + count;  // Equal keys have one rank, and follow each other from there.
    for (int64_t first = 0; first < count; first += kLanes<Key>) {
      const Vector<Key> ranks = count_above(keys, count, load(keys + first));
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes<Key>, count - first); ++lane) {
        work[ranks[lane] + earlier_ties[ranks[lane]]++] = positions[first + lane];
      }
    }
    return work;
  }

  // A stable radix sort on the distance from the best key, whose leading bytes are mostly 0.
  const Key* radix_sort() {
    using Distance = std::make_unsigned_t<Key>;
    const int64_t size = count;
    const auto [min, max] = std::ranges::minmax(std::span(keys, size));
    const Distance span = Distance(max) - Distance(min);
    int64_t from = 0;
    for (size_t shift = 0; shift < 8 * sizeof(Key) && (span >> shift) != 0; shift += 8, from = size - from) {
      const auto digit = [&](Key key) { return ((Distance(max) - Distance(key)) >> shift) & 0xffU; };
      std::array<uint32_t, 256> offsets{};
      for (int64_t i = from; i < from + size; ++i) ++offsets[digit(keys[i])];
      std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), uint32_t{0});
      for (int64_t i = from; i < from + size; ++i) {
        const int64_t offset = size - from + offsets[digit(keys[i])]++;
        keys[offset] = keys[i];
        positions[offset] = positions[i];
      }
    }
    return positions + from;
  }
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
