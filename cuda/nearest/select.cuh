#pragma once

#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// Selection among a few hundred keys by one warp. All its lanes call these.
namespace backreel::detail::gpu::nearest {

constexpr uint32_t kNoKey = 0xffffffff;

// It bisects on the keys' values, with the first `Cached` of each lane's in registers.
template <int Cached, bool MayHaveMore, class Key>
__device__ uint32_t bisect_keys(int count, uint32_t k, const Key& key) {
  uint32_t cached[Cached];
#pragma unroll
  for (int i = 0; i < Cached; ++i) {
    const int index = (i * kWarpThreads) + lane_index();
    cached[i] = index < count ? key(index) : kNoKey;
  }
  const auto for_each_key = [&](const auto& take) {
#pragma unroll
    for (const uint32_t own : cached) take(own);
    if constexpr (MayHaveMore) {
#pragma unroll 8
      for (int i = (Cached * kWarpThreads) + lane_index(); i < count; i += kWarpThreads) take(key(i));
    }
  };
  const auto largest_up_to = [&](uint32_t limit) {
    uint32_t gap = limit;
    // A larger key wraps round to more than the limit.
    for_each_key([&](uint32_t own) { gap = min(gap, limit - own); });
    return limit - __reduce_min_sync(kFullMask, gap);
  };
  uint32_t low = kNoKey;
  for_each_key([&](uint32_t own) { low = min(low, own); });
  low = __reduce_min_sync(kFullMask, low);
  if (k == 1) return low;
  uint32_t high = largest_up_to(kNoKey - 1);
  // The keys that matter mostly lie in one binade, and a query's own point far below.
  for (uint32_t middle = high - min((high - low + 1) / 2, 1U << 23); low < high;
       middle = low + ((high - low) / 2)) {
    uint32_t above = 0;
    for_each_key([&](uint32_t own) { ptx::count_if_greater(above, own, middle); });
    const uint32_t within = max(count, Cached * kWarpThreads) - warp_sum(above);
    if (within >= k && within <= k + (k / 16)) return largest_up_to(middle);
    low = within < k ? middle + 1 : low;
    high = within < k ? high : middle;
  }
  return high;
}

// The k-th least of key(0) to key(count - 1), or one up to k / 16 places later. Gives kNoKey if there are
// fewer than k, so no key may be that.
template <class Key>
__device__ uint32_t kth_least(int count, uint32_t k, const Key& key) {
  if (static_cast<uint32_t>(count) < k) return kNoKey;
  if (count <= 4 * kWarpThreads) return bisect_keys<4, false>(count, k, key);
  if (count <= 10 * kWarpThreads) return bisect_keys<10, false>(count, k, key);
  return bisect_keys<24, true>(count, k, key);
}

// Moves the items that it keeps to the front, and returns their number.
template <class Item, class Keeps>
__device__ int compact(Item* items, int count, const Keeps& keeps) {
  constexpr int kUnroll = 4;
  int kept = 0;
  for (int first = 0; first < count; first += kUnroll * kWarpThreads) {
    Item own[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      own[i] = items[min(first + (i * kWarpThreads) + lane_index(), count - 1)];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const bool stays = first + (i * kWarpThreads) + lane_index() < count && keeps(own[i]);
      const uint32_t staying = __ballot_sync(kFullMask, stays);
      if (stays) items[kept + __popc(staying & bits_below(lane_index()))] = own[i];
      kept += __popc(staying);
    }
  }
  __syncwarp();
  return kept;
}

}  // namespace backreel::detail::gpu::nearest
