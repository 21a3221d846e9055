#pragma once

#include "cuda/primitives/warp.cuh"

// Selection among a few hundred keys by one warp. All its lanes call these.
namespace backreel::detail::gpu::nearest {

constexpr uint32_t kNoKey = 0xffffffff;

// The k-th least of key(0) to key(count - 1), counting from 1, or kNoKey if there are fewer. It bisects on
// the keys' values, and keeps the first `Cached` of each lane's in registers.
template <int Cached, class Key>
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
#pragma unroll 4
    for (int i = (Cached * kWarpThreads) + lane_index(); i < count; i += kWarpThreads) take(key(i));
  };
  const auto largest_up_to = [&](uint32_t limit) {
    uint32_t largest = 0;
    for_each_key([&](uint32_t own) { largest = own <= limit ? max(largest, own) : largest; });
    return warp_max(largest);
  };
  uint32_t low = 0;
  uint32_t high = largest_up_to(kNoKey - 1);
  // The keys that matter mostly lie in a binade or two, so the first step assumes that.
  for (uint32_t middle = high - min(high, 1U << 24); low < high; middle = low + ((high - low) / 2)) {
    uint32_t within = 0;
    for_each_key([&](uint32_t own) { within += own <= middle ? 1 : 0; });
    within = warp_sum(within);
    if (within == k) return largest_up_to(middle);
    low = within < k ? middle + 1 : low;
    high = within < k ? high : middle;
  }
  return high;
}

// No key may be kNoKey.
template <class Key>
__device__ uint32_t kth_least(int count, uint32_t k, const Key& key) {
  if (static_cast<uint32_t>(count) < k) return kNoKey;
  if (k == 1) {
    uint32_t least = kNoKey;
#pragma unroll 4
    for (int i = lane_index(); i < count; i += kWarpThreads)
      least = min(least, static_cast<uint32_t>(key(i)));
    return __reduce_min_sync(kFullMask, least);
  }
  return count <= 4 * kWarpThreads ? bisect_keys<4>(count, k, key) : bisect_keys<16>(count, k, key);
}

// Moves the items that it keeps to the front, and returns their number.
template <class Item, class Keeps>
__device__ int compact(Item* items, int count, const Keeps& keeps) {
  constexpr int kUnroll = 4;
  int kept = 0;
  for (int first = 0; first < count; first += kUnroll * kWarpThreads) {
    Item own[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      own[i] = items[min(first + (i * kWarpThreads) + lane_index(), count - 1)];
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
