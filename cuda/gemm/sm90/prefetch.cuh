#pragma once

#include "cuda/gemm/sm90/params.h"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/warp.cuh"

// Memory would idle for microseconds while the Hopper kernel sets up and picks its first tiles. These are
// only hints, so they need not wait for the kernel before.
namespace backreel::detail::gpu::hopper {

__device__ inline void prefetch_share(const OperandHead& head) {
  if (head.block_bytes > 0)
    ptx::prefetch_bytes(head.data + (blockIdx.x * head.block_bytes), head.block_bytes);
}

__device__ inline void prefetch_operands(const Operands& operands) {
  ptx::prefetch_map(operands.a);
  ptx::prefetch_map(operands.b);
  ptx::prefetch_map(operands.out);
  prefetch_share(operands.a_head);
  prefetch_share(operands.b_head);
}

// One warp of each block calls it.
__device__ inline void warm_up_caches(const Job& job) {
  constexpr int kCacheLineBytes = 128;
  const IndexView& sizes = job.groups.sizes;
  if (const int offset = lane_index() * kCacheLineBytes;
      offset < job.groups.count * (sizes.is_64_bit ? 8 : 4)) {
    ptx::prefetch_l2(static_cast<const std::byte*>(sizes.data) + offset);
  }
  if (!ptx::is_elected_lane()) return;
  if (job.has_rows) prefetch_operands(job.by_rows);
  if (job.has_depth) prefetch_operands(job.by_depth);
}

}  // namespace backreel::detail::gpu::hopper
