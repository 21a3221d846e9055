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
  __device__ PrefixSum scan(uint32_t own) const { return {0, own}; }
};

// Needs a cooperative launch. Each group has a zeroed workspace in global memory: the barrier's counter, then
// three buffers that the collectives take in turn.
class BlockGroup {
 public:
  static constexpr bool kIsSingle = false;
  static constexpr int kBufferSize = 2048;  // For a histogram, or a count from each part.
  static constexpr int kWorkspaceSize = 1 + (3 * kBufferSize);

  __host__ __device__ BlockGroup(int parts, uint32_t* workspaces) : parts_(parts), workspaces_(workspaces) {}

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
    uint32_t* sums = buffer(0);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      if (counts[i] != 0) atomicAdd(sums + i, counts[i]);
    }
    end_turn();
    for (int i = threadIdx.x; i < size; i += blockDim.x) counts[i] = __ldcg(sums + i);
    __syncthreads();
  }

  // Over the blocks. `own` is uniform within a block.
  __device__ PrefixSum scan(uint32_t own) {
    uint32_t* values = buffer(0);
    if (threadIdx.x == 0) values[part()] = own;
    end_turn();
    PrefixSum sum{};
    for (int i = lane_index(); i < parts_; i += kWarpThreads) {
      const uint32_t value = __ldcg(values + i);
      sum.exclusive += i < part() ? value : 0;
      sum.total += value;
    }
    return {warp_sum(sum.exclusive), warp_sum(sum.total)};
  }

 private:
  __device__ uint32_t* workspace() const { return workspaces_ + (blockIdx.x / parts_ * kWorkspaceSize); }
  __device__ uint32_t* buffer(int turns_ahead) const {
    return workspace() + 1 + ((turn_ + turns_ahead) % 3 * kBufferSize);
  }

  // Past the barrier, all blocks have read the previous turn's buffer. None writes it before the next
  // barrier.
  __device__ void end_turn() {
    sync();
    const int first = (part() * blockDim.x) + threadIdx.x;
    for (int i = first; i < kBufferSize; i += parts_ * blockDim.x) buffer(2)[i] = 0;
    ++turn_;
  }

  int parts_;
  uint32_t* workspaces_;
  uint32_t turn_ = 0;
  uint32_t arrivals_ = 0;
};

}  // namespace backreel::detail::gpu::topk
