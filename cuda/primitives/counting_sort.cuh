#pragma once

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/common/kernel_override.h"
#include "ops/common/range.h"

// A stable sort of a modest number of small keys. A thread places one item, and every block builds the
// histogram of all keys for itself. With few items it counts them all, which costs less than a second launch.
// With more it sums the blocks' own histograms, which a first kernel has made.
namespace backreel::detail::gpu::counting_sort {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr int kMaxKeys = 512 + kWarpThreads;
constexpr int kMaxBlocksForOneLaunch = 8;

inline bool supports(int64_t count, int64_t key_limit) {
  const int64_t blocks = divide_up(count, kThreads);
  return key_limit <= kMaxKeys && blocks <= 1 << 10 && blocks * blocks * key_limit <= 1 << 25 &&
         may_take_tuned_kernel();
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

  template <class Keys>
  __device__ void count_all(const Keys& keys, int count) {
    int batch[kMaxBlocksForOneLaunch];
#pragma unroll
    for (int i = 0; i < kMaxBlocksForOneLaunch; ++i) {
      batch[i] = keys.unreported(min(threadIdx.x + (i * kThreads), count - 1));
    }
#pragma unroll
    for (int i = 0; i < kMaxBlocksForOneLaunch; ++i) {
      if (threadIdx.x + (i * kThreads) < count) atomicAdd(&(i < blockIdx.x ? earlier : rest)[batch[i]], 1);
    }
  }

  // The threads that share a key take the blocks in turn.
  __device__ void sum_histograms(const int* histograms, int key_limit) {
    const int key = threadIdx.x % key_limit;
    const int turns = kThreads / key_limit;
    if (threadIdx.x >= turns * key_limit) return;
    int before = 0;
    int all = 0;
#pragma unroll 8
    for (int block = threadIdx.x / key_limit; block < gridDim.x; block += turns) {
      const int count = histograms[(block * key_limit) + key];
      before += block < blockIdx.x ? count : 0;
      all += count;
    }
    atomicAdd(&earlier[key], before);
    atomicAdd(&rest[key], all - before);
  }

  // Thread i takes key i, and returns the positions of its items. Then an item's position is `earlier` plus
  // `by_warp`, plus its rank in its warp.
  __device__ Range scan_offsets(int key_limit) {
    const int key = threadIdx.x;
    const int total = key < key_limit ? earlier[key] + rest[key] : 0;
    const int inclusive = inclusive_sum(total);
    if (key < kMaxKeys && lane_index() == kWarpThreads - 1) warp_totals[warp_index()] = inclusive;
    __syncthreads();
    if (key >= key_limit) return {};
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
    return {start, start + total};
  }
};

template <class Keys>
__global__ void __launch_bounds__(kThreads)
    block_histograms(const Keys keys, int key_limit, int count, int* histograms) {
  __shared__ int histogram[kMaxKeys];
  if (threadIdx.x < key_limit) histogram[threadIdx.x] = 0;
  __syncthreads();
  pdl_sync();
  if (thread_index() < count) atomicAdd(&histogram[keys.unreported(thread_index())], 1);
  __syncthreads();
  if (threadIdx.x < key_limit) histograms[(blockIdx.x * key_limit) + threadIdx.x] = histogram[threadIdx.x];
}

template <class Keys, class Output>
__global__ void __launch_bounds__(kThreads)
    counting_sort_kernel(const Keys keys, int key_limit, int count, const int* histograms,
                         const __grid_constant__ Output output) {
  __shared__ Counts counts;
  counts.clear(key_limit);
  __syncthreads();
  pdl_sync();

  if (gridDim.x > kMaxBlocksForOneLaunch) {
    counts.sum_histograms(histograms, key_limit);
  } else if (count > 0) {
    counts.count_all(keys, count);
  }
  const auto item = static_cast<int>(thread_index());
  const int key = item < count ? static_cast<int>(keys[item]) : -1;
  const unsigned peers = __match_any_sync(kFullMask, key);
  const int rank = __popc(peers & ((1U << lane_index()) - 1));
  if (key >= 0 && rank == 0) counts.by_warp[warp_index()][key] = __popc(peers);
  __syncthreads();

  const Range positions = counts.scan_offsets(key_limit);
  if (item < key_limit) output.set_size(item, positions);
  __syncthreads();
  if (key >= 0) output.place(item, key, counts.earlier[key] + counts.by_warp[warp_index()][key] + rank);
}

// `keys` are read as BoundedIndices are. It calls output.place(item, key, position) for each item, and
// output.set_size(key, positions) for each key.
template <class Keys, class Output>
void launch(Gpu device, const Keys& keys, int64_t key_limit, int64_t count, const Output& output) {
  const Grid grid{
      .blocks = std::max<int64_t>(divide_up(count, kThreads), 1), .threads = kThreads, .pdl = true};
  const bool takes_two = grid.blocks > kMaxBlocksForOneLaunch;
  const Scratch<int> histograms(device, takes_two ? grid.blocks * key_limit : 0);
  if (takes_two) launch_grid(device, grid, block_histograms<Keys>, keys, key_limit, count, histograms.data());
  launch_grid(device, grid, counting_sort_kernel<Keys, Output>, keys, key_limit, count, histograms.data(),
              output);
}

}  // namespace backreel::detail::gpu::counting_sort
