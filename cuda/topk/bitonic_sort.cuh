#pragma once

#include <cstdint>

#include "cuda/primitives/bitonic.cuh"

// Sorts the selected items, best first.
namespace backreel::detail::gpu::topk {

using namespace bitonic;

template <class Key>
struct alignas(2 * sizeof(Key)) SortItem {
  uint32_t not_position;  // Complemented, so that the lower position wins a tie.
  Key key;

  // A zeroed item is worse than any score.
  __device__ static SortItem of(Key key, uint32_t position) { return {~position, key}; }
  __device__ uint32_t position() const { return ~not_position; }

  __device__ bool beats(const SortItem& other) const {
    if constexpr (sizeof(Key) == 4) {
      return ((uint64_t{key} << 32) | not_position) > ((uint64_t{other.key} << 32) | other.not_position);
    } else {
      return key != other.key ? key > other.key : not_position > other.not_position;
    }
  }
};

// Items in shared memory, swizzled within sets of kSet against bank conflicts. The buffer must be padded().
template <class Key>
struct SharedSlots {
  static constexpr int kSet = 16;

  SortItem<Key>* items;
  int count;

  __host__ __device__ static int padded(int count) { return (count + kSet - 1) & -kSet; }
  __device__ SortItem<Key> get(int slot) const { return items[swizzle(slot)]; }
  __device__ void set(int slot, const SortItem<Key>& item) const { items[swizzle(slot)] = item; }
  __device__ static int swizzle(int slot) { return slot ^ ((slot >> 3) & (kSet - 1)); }
};

// Sorts item(0) to item(count - 1), and calls emit(rank, position) for each. One thread calls item(i), once,
// and it may read buffer[i]. `buffer` must be padded().
template <class MakeItem, class Sync, class Emit>
__device__ void sort_items(SortItem<uint32_t>* buffer, int count, const MakeItem& item, ThreadGroup threads,
                           const Sync& sync, const Emit& emit) {
  using Slots = SharedSlots<uint32_t>;
  const Slots slots{buffer, Slots::padded(count)};
#pragma unroll 1
  for (int i = threads.thread_rank; i < slots.count; i += threads.size) {
    buffer[i] = i < count ? item(i) : SortItem<uint32_t>{};
  }

  // For a few items a rank sort is faster: each counts the items that beat it.
  if (count <= 96) {
    sync();
#pragma unroll 1
    for (int i = threads.thread_rank; i < count; i += threads.size) {
      const SortItem<uint32_t> own = buffer[i];
      int rank = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += 8) {
#pragma unroll
        for (int other = first; other < first + 8; ++other) rank += buffer[other].beats(own) ? 1 : 0;
      }
      emit(rank, own.position());
    }
    return;
  }
  run_merges(slots, kFusedStages, kFusedStages, last_merge_for(count), threads, sync);
#pragma unroll 1
  for (int i = threads.thread_rank; i < count; i += threads.size) emit(i, slots.get(i).position());
}

}  // namespace backreel::detail::gpu::topk
