#pragma once

#include <cstdint>

// Puts winners in order of rank, by a bitonic network in which every exchange moves the better item down.
// Slots past the end then act as worst of all, so the count need not be a power of two.
namespace backreel::detail::gpu::selection {

// Threads that work together: several blocks, one, or some lanes of a warp.
struct Team {
  int member, size;
};

template <class Key>
struct alignas(2 * sizeof(Key)) Ranked {
  uint32_t earliness;  // The position's complement.
  Key key;

  // Zeros make an item that is worse than any score.
  __device__ static Ranked of(Key key, uint32_t position) { return {~position, key}; }
  __device__ uint32_t position() const { return ~earliness; }

  __device__ bool beats(const Ranked& other) const {
    if constexpr (sizeof(Key) == 4) {
      return ((uint64_t{key} << 32) | earliness) > ((uint64_t{other.key} << 32) | other.earliness);
    } else {
      return key != other.key ? key > other.key : earliness > other.earliness;
    }
  }
};

// Items in shared memory, shuffled within sets so that the network's strides avoid bank conflicts. It needs
// room for whole sets.
template <class Key>
struct SharedSlots {
  static constexpr int kSet = 16;

  Ranked<Key>* items;
  int count;

  __host__ __device__ static int room_for(int count) { return (count + kSet - 1) & -kSet; }
  __device__ Ranked<Key> get(int slot) const { return items[place(slot)]; }
  __device__ void set(int slot, const Ranked<Key>& item) const { items[place(slot)] = item; }
  __device__ static int place(int slot) { return slot ^ ((slot >> 3) & (kSet - 1)); }
};

// A thread takes eight items through three stages of the network at a time.
constexpr int kStagesAtOnce = 3;

// The stages that pair slots 2^(top - 1) apart, and the next two if there are any. A merge starts by pairing
// each slot with its mirror image instead. The first merge, with a top of 3, also sorts its halves.
template <class Slots>
__device__ void run_stages(const Slots& slots, int top, bool starts_merge, Team team) {
  using Index = decltype(slots.count);
  constexpr int kItems = 1 << kStagesAtOnce;
  const int low = max(top - kStagesAtOnce, 0);
  const Index low_bits = (Index{1} << low) - 1;
#pragma unroll 1
  for (Index group = team.member;; group += team.size) {
    const Index first = ((group & ~low_bits) << kStagesAtOnce) | (group & low_bits);
    if (first >= slots.count) return;
    const auto slot = [&](int i) {
      return (first + (Index{i} << low)) ^ (starts_merge && i >= kItems / 2 ? low_bits : 0);
    };
    decltype(slots.get(0)) items[kItems] = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (slot(i) < slots.count) items[i] = slots.get(slot(i));
    }
    const auto order_pairs = [&](int partner) {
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
      order_pairs(1);
      order_pairs(3);
      order_pairs(1);
    }
    if (starts_merge) order_pairs(7);
    if (!starts_merge && top >= 3) order_pairs(4);
    if (top >= 2) order_pairs(2);
    order_pairs(1);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (slot(i) < slots.count) slots.set(slot(i), items[i]);
    }
  }
}

// Runs the merges into spans of 2^first_merge to 2^last_merge slots. The first may be under way, at `top`. A
// `sync` comes before and after.
template <class Slots, class Sync>
__device__ void run_merges(const Slots& slots, int first_merge, int top, int last_merge, Team team,
                           const Sync& sync) {
  sync();
  for (int merge = first_merge; merge <= last_merge; top = ++merge) {
    for (; top > 0; top -= kStagesAtOnce) {
      run_stages(slots, top, top == merge, team);
      sync();
    }
  }
}

// The merge that leaves this many slots sorted.
__device__ inline int last_merge_for(int64_t count) {
  return count > 8 ? 64 - __clzll(count - 1) : kStagesAtOnce;
}

// Calls list(rank, position) for each of item(0) to item(count - 1), which are made once, by their thread of
// the team. `room` holds whole sets. Item i may be made from what room[i] holds.
template <class MakeItem, class Sync, class List>
__device__ void list_best_first(Ranked<uint32_t>* room, int count, const MakeItem& item, Team team,
                                const Sync& sync, const List& list) {
  using Slots = SharedSlots<uint32_t>;
  const Slots slots{room, Slots::room_for(count)};
#pragma unroll 1
  for (int i = team.member; i < slots.count; i += team.size) {
    room[i] = i < count ? item(i) : Ranked<uint32_t>{};
  }

  // A few items are sooner ranked by counting those that beat them.
  if (count <= 96) {
    sync();
#pragma unroll 1
    for (int i = team.member; i < count; i += team.size) {
      const Ranked<uint32_t> own = room[i];
      int rank = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += 8) {
#pragma unroll
        for (int other = first; other < first + 8; ++other) rank += room[other].beats(own) ? 1 : 0;
      }
      list(rank, own.position());
    }
    return;
  }
  run_merges(slots, kStagesAtOnce, kStagesAtOnce, last_merge_for(count), team, sync);
#pragma unroll 1
  for (int i = team.member; i < count; i += team.size) list(i, slots.get(i).position());
}

}  // namespace backreel::detail::gpu::selection
