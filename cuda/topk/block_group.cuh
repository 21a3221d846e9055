#pragma once

#include <cstdint>

#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// The blocks that share a row in the plain kernel: one, or several that wait for each other.
namespace backreel::detail::gpu::selection {

struct LoneBlock {
  static constexpr bool kIsAlone = true;

  __device__ int piece() const { return 0; }
  __device__ int pieces() const { return 1; }
  __device__ void sync() const { __syncthreads(); }
  __device__ void add_up(uint32_t* /*counts*/, int /*size*/) const {}
};

// All blocks of the grid must run at once. Each row has a board in global memory, which starts as zeros: a
// count of arrivals, and then fresh room for every exchange.
class Crew {
 public:
  static constexpr bool kIsAlone = false;

  __host__ __device__ Crew(int pieces, uint32_t* boards, int board_size)
      : pieces_(pieces), boards_(boards), board_size_(board_size) {}

  __device__ int piece() const { return static_cast<int>(blockIdx.x % pieces_); }
  __device__ int pieces() const { return pieces_; }

  __device__ void sync() {
    arrivals_ += pieces_;
    __syncthreads();
    if (threadIdx.x == 0) ptx::arrive_and_wait(board(), arrivals_);
    __syncthreads();
  }

  // Replaces each block's counts, in shared memory, with their sums over the crew. A barrier must come first.
  __device__ void add_up(uint32_t* counts, int size) {
    uint32_t* sums = take_room(size);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      if (counts[i] != 0) atomicAdd(sums + i, counts[i]);
    }
    sync();
    for (int i = threadIdx.x; i < size; i += blockDim.x) counts[i] = sums[i];
    __syncthreads();
  }

  // Of a value that all threads of a block share.
  __device__ uint32_t sum_over_earlier_pieces(uint32_t own) {
    uint32_t* values = take_room(pieces_);
    if (threadIdx.x == 0) values[piece()] = own;
    sync();
    uint32_t sum = 0;
    for (int i = lane_index(); i < piece(); i += kWarpThreads) sum += values[i];
    return sum_of_lanes(sum);
  }

 private:
  __device__ uint32_t* board() const { return boards_ + (blockIdx.x / pieces_ * board_size_); }
  __device__ uint32_t* take_room(int size) {
    used_ += size;
    return board() + (used_ - size);
  }

  int pieces_;
  uint32_t* boards_;
  int board_size_;
  int used_ = 1;
  uint32_t arrivals_ = 0;
};

}  // namespace backreel::detail::gpu::selection
