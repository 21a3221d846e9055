#pragma once

#include <bit>

#include "cuda/primitives/launch.cuh"
#include "ops/common/index_view.h"
#include "ops/common/range.h"

namespace backreel::detail::gpu {

// Items 0 to count - 1 in order of their keys, and in their own order where keys are equal.
struct SortedItems {
  const uint64_t* keys;
  const int64_t* items;
  int64_t count;

  __device__ int64_t count_below(uint64_t key) const {
    return partition_point(0, count, [&](int64_t i) { return keys[i] < key; });
  }
};

template <class KeyOf>
struct FillPairs {
  KeyOf key_of;
  uint64_t* keys;
  int64_t* items;

  __device__ void operator()(int64_t i) const {
    keys[i] = key_of(i);
    items[i] = i;
  }
};

// Scattered sums sort their terms instead of using atomics, which fixes the order of the additions.
class StableSort {
 public:
  // How many of the keys' low bits may be set.
  struct KeyBits {
    int count;

    static KeyBits below(int64_t limit) {
      return {static_cast<int>(std::bit_width(static_cast<uint64_t>(limit - 1)))};
    }
  };

  // `key_of(item)` runs on the GPU.
  template <class KeyOf>
  StableSort(Gpu device, int64_t count, KeyBits bits, const KeyOf& key_of) : StableSort(device, count) {
    fill_and_sort(device, bits, key_of);
  }

  template <class KeyOf>
  StableSort(Gpu device, int64_t count, int64_t key_limit, const KeyOf& key_of)
      : StableSort(device, count, KeyBits::below(key_limit), key_of) {}

  StableSort(Gpu device, int64_t count, const BoundedIndices& keys);

  const SortedItems& sorted() const { return sorted_; }

 private:
  StableSort(Gpu device, int64_t count)
      : keys_(device, 2 * count), items_(device, 2 * count), sorted_{keys_.data(), items_.data(), count} {}

  template <class KeyOf>
  void fill_and_sort(Gpu device, KeyBits bits, const KeyOf& key_of) {
    launch_for_each(device, sorted_.count, FillPairs<KeyOf>{key_of, keys_.data(), items_.data()});
    if (sorted_.count > 1 && bits.count > 0) sort(device, bits.count);
  }

  void sort(Gpu device, int key_bits);

  // Double buffers, for the passes of CUB's radix sort.
  Scratch<uint64_t> keys_;
  Scratch<int64_t> items_;
  SortedItems sorted_;
};

}  // namespace backreel::detail::gpu
