#pragma once

#include <cstdint>

// Puts winners in order of rank.
namespace backreel::detail::gpu {

// Threads that work together: a block, or some lanes of a warp.
struct Team {
  int member, size;
};

// A bitonic network in which every exchange moves the better item down. Slots past the end then act as worst
// of all, so the count need not be a power of two. Calls order(low, high) for each exchange.
template <class Index, class Sync, class Order>
__device__ void run_sorting_network(Index count, Team team, const Sync& sync, const Order& order) {
  for (Index span = 2; span < 2 * count; span *= 2) {
    for (Index half = span / 2; half > 0; half /= 2) {
      sync();
      const Index partner = half == span / 2 ? span - 1 : half;
      for (Index pair = team.member;; pair += team.size) {
        const Index low = (2 * pair) - (pair & (half - 1));
        if (low >= count) break;
        if ((low ^ partner) < count) order(low, low ^ partner);
      }
    }
  }
  sync();
}

// A key and a position as one number, which is higher for the better score. 0 is worse than any.
using Ranked = uint64_t;

__device__ inline Ranked ranked(uint32_t key, uint32_t position) { return (Ranked{key} << 32) | ~position; }
__device__ inline uint32_t position_of(Ranked item) { return ~static_cast<uint32_t>(item); }

template <class Sync>
__device__ void sort_best_first(Ranked* items, int count, Team team, const Sync& sync) {
  run_sorting_network(count, team, sync, [items](int low, int high) {
    const Ranked a = items[low];
    const Ranked b = items[high];
    if (a >= b) return;
    items[low] = b;
    items[high] = a;
  });
}

}  // namespace backreel::detail::gpu
