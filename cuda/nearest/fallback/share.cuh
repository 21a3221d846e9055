#pragma once

#include "cuda/nearest/filter_params.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail::gpu::nearest {

// One block's share of one phase of the fallback.
struct Share {
  int index, count;

  // Calls body(i) for its part of the items. `Lanes` lanes take each, and whole warps go round together, so i
  // may be past the end.
  template <int Lanes = 1, class Body>
  __device__ void for_each_with_warp(int64_t items, const Body& body) const {
    const int64_t step = int64_t{count} * (kBlockThreads / Lanes);
    for (int64_t first = ((index * kBlockThreads) + threadIdx.x - lane_index()) / Lanes; first < items;
         first += step) {
      body(static_cast<int>(first) + (lane_index() / Lanes));
    }
  }

  // The same, with no i past the end.
  template <int Lanes = 1, class Body>
  __device__ void for_each(int64_t items, const Body& body) const {
    for_each_with_warp<Lanes>(items, [&](int i) {
      if (i < items) body(i);
    });
  }
};

// Runs body(phase, share) for each share of each phase, and starts no phase before the last has finished.
// Blocks take the shares in order, so one that waits, waits for blocks that are running.
template <class Body>
__device__ void run_phases(const Fallback& fallback, int phases, const Body& body) {
  __shared__ int next;
  for (;;) {
    if (threadIdx.x == 0) {
      next = atomicAdd(&fallback.counts->started, 1);
      if (next < phases * fallback.shares) {
        ptx::wait_acquire(&fallback.counts->finished, next - (next % fallback.shares));
      }
    }
    __syncthreads();
    if (next >= phases * fallback.shares) return;
    body(next / fallback.shares, Share{next % fallback.shares, fallback.shares});
    __syncthreads();
    if (threadIdx.x == 0) ptx::arrive_release(&fallback.counts->finished);
  }
}

}  // namespace backreel::detail::gpu::nearest
