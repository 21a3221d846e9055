#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/grid.h"
#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {

template <class... Arguments>
void launch_grid(Gpu device, const Grid& grid, void (*kernel)(Arguments...),
                 const std::type_identity_t<Arguments>&... arguments) {
  const void* addresses[] = {&arguments...};
  launch_untyped(device, grid, reinterpret_cast<const void*>(kernel), addresses);
}

// The first statement of a PDL kernel that has no prologue. Its launch overlaps the previous kernel, and the
// next launch overlaps this one.
__device__ inline void pdl_sync() {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
}

__device__ inline int64_t thread_index() { return (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; }

// GEMMs go from their first row to their last. A kernel that goes in reverse starts with what the previous
// kernel left in L2, and ends with what the next one reads first.
__device__ inline int64_t reversed_thread_index() {
  return (int64_t{gridDim.x - 1 - blockIdx.x} * blockDim.x) + threadIdx.x;
}

template <class Function>
__global__ void for_each_kernel(const __grid_constant__ Function function, int64_t count) {
  pdl_sync();
  const int64_t i = reversed_thread_index();
  if (i < count) function(i);
}

// Calls function(i) for every i below `count`, each on its own thread.
template <class Function>
void launch_for_each(Gpu device, int64_t count, const Function& function) {
  launch_grid(device, {.blocks = divide_up(count, kBlockThreads), .pdl = true}, for_each_kernel<Function>,
              function, count);
}

}  // namespace backreel::detail::gpu
