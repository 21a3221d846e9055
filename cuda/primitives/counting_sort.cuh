#pragma once

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/common/index_view.h"
#include "ops/common/kernel_override.h"

// A stable sort of a modest number of small keys, in one launch. A thread places one item. Every block builds
// the histogram of all keys for itself, which costs less than a grid-wide barrier.
namespace backreel::detail::gpu::counting_sort {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr int kMaxKeys = 512;

inline bool supports(int64_t count, int64_t key_limit) {
  return count <= 128 * kThreads && key_limit <= kMaxKeys && may_take_tuned_kernel();
}

struct Counts {
  // By key: items before this block's, and all the rest.
  int earlier[kMaxKeys], rest[kMaxKeys];
  uint16_t by_warp[kWarps][kMaxKeys];  // Within this block.
  int warp_totals[kMaxKeys / kWarpThreads];

  __device__ void clear(int key_limit) {
    for (int key = lane_index(); key < key_limit; key += kWarpThreads) by_warp[warp_index()][key] = 0;
    if (threadIdx.x < key_limit) earlier[threadIdx.x] = rest[threadIdx.x] = 0;
  }

  __device__ void count_all(const BoundedIndices& keys, int count) {
    constexpr int kBatch = 8;
    for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
      int batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = keys.unreported(min(first + (i * kThreads), count - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int item = first + (i * kThreads);
        if (item < count) atomicAdd(&(item < blockIdx.x * kThreads ? earlier : rest)[batch[i]], 1);
      }
    }
  }

  // Thread i takes key i, and returns its total. Then an item's position is `earlier` plus `by_warp`, plus
  // its rank in its warp.
  __device__ int scan_offsets(int key_limit) {
    const int key = threadIdx.x;
    const int total = key < key_limit ? earlier[key] + rest[key] : 0;
    const int inclusive = inclusive_sum(total);
    if (key < kMaxKeys && lane_index() == kWarpThreads - 1) warp_totals[warp_index()] = inclusive;
    __syncthreads();
    if (key >= key_limit) return 0;
    int start = inclusive - total;
    for (int warp = 0; warp < warp_index(); ++warp) start += warp_totals[warp];
    earlier[key] += start;
    int running = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int own = by_warp[warp][key];
      by_warp[warp][key] = running;
      running += own;
    }
    return total;
  }
};

template <class Emit>
__global__ void __launch_bounds__(kThreads)
    counting_sort_kernel(const BoundedIndices keys, int count, const Emit emit, int64_t* totals) {
  __shared__ Counts counts;
  const auto key_limit = static_cast<int>(keys.limit);
  counts.clear(key_limit);
  __syncthreads();
  pdl_sync();

  if (count > 0) counts.count_all(keys, count);
  const auto item = static_cast<int>(thread_index());
  const int key = item < count ? static_cast<int>(keys[item]) : -1;
  const unsigned peers = __match_any_sync(kFullMask, key);
  const int rank = __popc(peers & ((1U << lane_index()) - 1));
  if (key >= 0 && rank == 0) counts.by_warp[warp_index()][key] = __popc(peers);
  __syncthreads();

  const int total = counts.scan_offsets(key_limit);
  if (totals != nullptr && item < key_limit) totals[item] = total;
  __syncthreads();
  if (key >= 0) emit(item, key, counts.earlier[key] + counts.by_warp[warp_index()][key] + rank);
}

// Calls emit(item, key, position) for each item. `totals`, unless null, gets the count of each key.
template <class Emit>
void launch(Gpu device, const BoundedIndices& keys, int64_t count, const Emit& emit, int64_t* totals) {
  const Grid grid{
      .blocks = std::max<int64_t>(divide_up(count, kThreads), 1), .threads = kThreads, .pdl = true};
  launch_grid(device, grid, counting_sort_kernel<Emit>, keys, static_cast<int>(count), emit, totals);
}

}  // namespace backreel::detail::gpu::counting_sort
