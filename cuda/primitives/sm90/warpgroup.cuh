#pragma once

#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// What a warp-specialized kernel needs to give its warps their roles.
namespace backreel::detail::gpu {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

__device__ inline int warp_in_warpgroup() { return warp_index() % kWarpgroupWarps; }

// For a block that has an SM to itself, and one producer warpgroup. Registers are given out by eights.
BACKREEL_HOST_DEVICE constexpr int consumer_registers(int warpgroups, int producer_registers) {
  const int at_launch = 512 / (warpgroups + 1) / 8 * 8;
  return ((at_launch * (warpgroups + 1)) - producer_registers) / warpgroups / 8 * 8;
}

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
