#pragma once

#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// What a warp-specialized kernel needs to give its warps their roles.
namespace backreel::detail::gpu {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

__device__ inline int warp_in_warpgroup() { return warp_index() % kWarpgroupWarps; }

namespace ptx {

// True in one lane of a whole warp. Unlike a test of the lane, it tells the compiler that there is just one.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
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
