#pragma once

#include <cstdint>

// Sorts the selected items, best first, with a bitonic network in which every exchange moves the better item
// to the lower slot. Slots past the end then act as the worst, so the count need not be a power of two.
namespace backreel::detail::gpu::topk {

// Threads that work together: several blocks, one, or some lanes of a warp.
struct ThreadGroup {
  int thread_rank, size;
};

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

// A thread takes eight items through three stages of the network in registers.
constexpr int kFusedStages = 3;

// The stages that pair slots 2^(top - 1) apart, and the next two if there are any. A merge starts by pairing
// each slot with its mirror image instead. The first merge, with a top of 3, also sorts its halves.
template <class Slots>
__device__ void run_stages(const Slots& slots, int top, bool starts_merge, ThreadGroup threads) {
  using Index = decltype(slots.count);
  constexpr int kItems = 1 << kFusedStages;
  const int low = max(top - kFusedStages, 0);
  const Index low_bits = (Index{1} << low) - 1;
#pragma unroll 1
  for (Index group = threads.thread_rank;; group += threads.size) {
    const Index first = ((group & ~low_bits) << kFusedStages) | (group & low_bits);
    if (first >= slots.count) return;
    const auto slot = [&](int i) {
      return (first + (Index{i} << low)) ^ (starts_merge && i >= kItems / 2 ? low_bits : 0);
    };
    decltype(slots.get(0)) items[kItems] = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (slot(i) < slots.count) items[i] = slots.get(slot(i));
    }
    const auto compare_exchange = [&](int partner) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (i > (i ^ partner)) continue;
        const auto a = items[i];
        const auto b = items[i ^ partner];
        items[i] = b.beats(a) ? b : a;
        items[i ^ partner] = b.beats(a) ? a : b;
      }
    };
    if (starts_merge && low == 0) {
      compare_exchange(1);
      compare_exchange(3);
      compare_exchange(1);
    }
    if (starts_merge) compare_exchange(7);
    if (!starts_merge && top >= 3) compare_exchange(4);
    if (top >= 2) compare_exchange(2);
    compare_exchange(1);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (slot(i) < slots.count) slots.set(slot(i), items[i]);
    }
  }
}

// Runs the merges into spans of 2^first_merge to 2^last_merge slots. The first starts at stage `top`. Calls
// `sync` before and after.
template <class Slots, class Sync>
__device__ void run_merges(const Slots& slots, int first_merge, int top, int last_merge, ThreadGroup threads,
                           const Sync& sync) {
  sync();
  for (int merge = first_merge; merge <= last_merge; top = ++merge) {
    for (; top > 0; top -= kFusedStages) {
      run_stages(slots, top, top == merge, threads);
      sync();
    }
  }
}

// The merge that leaves this many slots sorted.
__device__ inline int last_merge_for(int64_t count) {
  return count > 8 ? 64 - __clzll(count - 1) : kFusedStages;
}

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
