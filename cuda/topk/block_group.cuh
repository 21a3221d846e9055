#pragma once

#include <cstdint>

#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// The blocks that share a row in the plain kernel: one, or a group with a barrier in global memory.
namespace backreel::detail::gpu::topk {

struct SingleBlock {
  static constexpr bool kIsSingle = true;

  __device__ int part() const { return 0; }
  __device__ int parts() const { return 1; }
  __device__ void sync() const { __syncthreads(); }
  __device__ void all_reduce(uint32_t* /*counts*/, int /*size*/) const {}
};

// Needs a cooperative launch. Each row has a zeroed workspace in global memory: the barrier's counter, then a
// fresh region for every collective.
class BlockGroup {
 public:
  static constexpr bool kIsSingle = false;

  __host__ __device__ BlockGroup(int parts, uint32_t* workspaces, int workspace_size)
      : parts_(parts), workspaces_(workspaces), workspace_size_(workspace_size) {}

  __device__ int part() const { return static_cast<int>(blockIdx.x % parts_); }
  __device__ int parts() const { return parts_; }

  __device__ void sync() {
    arrivals_ += parts_;
    __syncthreads();
    if (threadIdx.x == 0) ptx::arrive_and_wait(workspace(), arrivals_);
    __syncthreads();
  }

  // Sums the blocks' counts, in place in shared memory. A barrier must come first.
  __device__ void all_reduce(uint32_t* counts, int size) {
    uint32_t* sums = allocate(size);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      if (counts[i] != 0) atomicAdd(sums + i, counts[i]);
    }
    sync();
    for (int i = threadIdx.x; i < size; i += blockDim.x) counts[i] = sums[i];
    __syncthreads();
  }

  // Over the blocks. `own` is uniform within a block.
  __device__ uint32_t exclusive_sum(uint32_t own) {
    uint32_t* values = allocate(parts_);
    if (threadIdx.x == 0) values[part()] = own;
    sync();
    uint32_t sum = 0;
    for (int i = lane_index(); i < part(); i += kWarpThreads) sum += values[i];
    return warp_sum(sum);
  }

 private:
  __device__ uint32_t* workspace() const { return workspaces_ + (blockIdx.x / parts_ * workspace_size_); }
  __device__ uint32_t* allocate(int size) {
    used_ += size;
    return workspace() + (used_ - size);
  }

  int parts_;
  uint32_t* workspaces_;
  int workspace_size_;
  int used_ = 1;
  uint32_t arrivals_ = 0;
};

}  // namespace backreel::detail::gpu::topk
