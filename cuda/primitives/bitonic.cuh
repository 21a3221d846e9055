#pragma once

#include <cstdint>

// A bitonic network in which every exchange moves the better item to the lower slot. Slots past the end then
// act as the worst, so the count need not be a power of two. `Slots` has count, get(slot) and set(slot,
// item). An item has beats(other), and a value-initialized one beats none.
namespace backreel::detail::gpu::bitonic {

// Threads that work together: several blocks, one, or some lanes of a warp.
struct ThreadGroup {
  int thread_rank, size;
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

}  // namespace backreel::detail::gpu::bitonic
