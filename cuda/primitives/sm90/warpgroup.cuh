#pragma once

#include "cuda/primitives/warp.cuh"

// What a warp-specialized kernel needs to give its warps their roles.
namespace backreel::detail::gpu {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

// The shuffle tells the compiler that all lanes have the same value.
__device__ inline int uniform_warp_index() { return warp_shuffle(warp_index(), 0); }
__device__ inline int warp_in_warpgroup() { return warp_index() % kWarpgroupWarps; }

namespace ptx {

// True in one lane of a whole warp. Unlike a test of the lane, it tells the compiler that there is just one.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Among some of a block's warps. Barrier 0 belongs to __syncthreads.
template <int Threads>
__device__ void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// Producers hand their spare registers to the consumers.
template <int Registers>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace ptx
}  // namespace backreel::detail::gpu
