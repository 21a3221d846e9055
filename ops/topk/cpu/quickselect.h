#pragma once

#include <numeric>

#include "ops/topk/cpu/keys.h"

// A vectorized quickselect of the k-th highest key.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Up to this count, comparing all pairs is faster than partitioning, whose branches mispredict.
template <class Key>
constexpr int64_t kMaxKeysCompared = 4 * kLanes<Key>;

// How many of the array's keys are above each lane's.
template <class Key>
Vector<Key> count_above(const Key* keys, int64_t count, Vector<Key> own) {
  Vector<Key> above{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) above -= broadcast(keys[i]) > own;
  return above;
}

template <class Key>
Key kth_by_comparing(const Key* keys, int64_t count, int64_t k) {
  const Vector<Key> none = broadcast(std::numeric_limits<Key>::max());
  Vector<Key> min = none;
  for (int64_t i = 0; i < count; i += kLanes<Key>) {
    const Vector<Key> own = load(keys + i);
    min = lesser(min, count_above(keys, count, own) < static_cast<Key>(k) ? own : none);
  }
  return min_lane(min);
}

template <class Key>
int64_t count_at_least(const Key* keys, int64_t count, Key threshold) {
  Vector<Key> counts{};
  for (int64_t i = 0; i < count; i += kLanes<Key>) counts -= load(keys + i) >= threshold;
  return static_cast<std::make_unsigned_t<Key>>(sum_of_lanes(counts));
}

// A key whose rank is likely to be near k. From a large sample it errs toward the middle, which leaves the
// k-th in the smaller part.
template <int64_t Size, class Key>
Key sample_pivot(const Key* keys, int64_t count, int64_t k) {
  std::array<Key, Size + kLanes<Key>> sample;
  for (int64_t i = 0; i < Size; ++i) sample[i] = keys[i * (count / Size)];
  pad(sample.data(), Size);
  const int64_t margin = (2 * k < count ? Size : -Size) / 16;
  return kth_by_comparing(sample.data(), Size, 1 + ((k - 1) * Size / count) + margin);
}

// k counts from 1. `keys` is padded. `work` has as much room, and may be the same array.
template <class Key>
[[gnu::noinline]] Key quickselect(const Key* keys, int64_t count, int64_t k, Key* work) {
  // Later rounds bisect the key range, which bounds the worst case.
  constexpr int kSampledRounds = 16;
  Key low = kNoKey<Key> + 1;
  Key high = std::numeric_limits<Key>::max() - 1;
  for (int round = 0; count > std::max<int64_t>(kMaxKeysCompared<Key>, 8); ++round) {
    Key pivot = std::midpoint(low, high);
    if (round < kSampledRounds) {
      pivot = count < 4096 ? sample_pivot<8>(keys, count, k) : sample_pivot<64>(keys, count, k);
    }
    const bool is_above = count_at_least<Key>(keys, count, pivot + 1) >= k;
    if (is_above) {
      low = pivot + 1;
    } else {
      const int64_t passed = count_at_least(keys, count, pivot);
      if (passed >= k) return pivot;
      k -= passed;
      high = pivot - 1;
    }
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i += kLanes<Key>) {
      const Vector<Key> batch = load(keys + i);
      const auto inside = Lanes<Key>::at_least(batch > high ? broadcast(kNoKey<Key>) : batch, broadcast(low));
      inside.compress_store(batch, work + kept);
      kept += inside.count();
    }
    pad(work, kept);
    keys = work;
    count = kept;
  }
  return kth_by_comparing(keys, count, k);
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
