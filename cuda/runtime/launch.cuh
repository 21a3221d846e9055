#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu_runtime.h"
#include "grid.h"
#include "ptx.cuh"
#include "status.h"

namespace backreel::detail::gpu {

inline Grid thread_for_each(int64_t count) { return {.blocks = divide_up(count, kBlockThreads)}; }

template <class... Parameters>
void launch_grid(Gpu device, const Grid& grid, void (*kernel)(Parameters...),
                 const std::type_identity_t<Parameters>&... arguments) {
  const void* addresses[] = {&arguments...};
  launch_untyped(device, grid, reinterpret_cast<const void*>(kernel), addresses);
}

// The first statement of a kernel that starts early and has nothing to do meanwhile. Its launch then hides
// behind the kernel before it, and the next one's behind it.
__device__ inline void take_turn() {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
}

__device__ inline int64_t thread_index() { return (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; }

// Products work from their first row to their last. A kernel that works the other way starts with what the
// one before it has left in the cache, and ends with what the next one reads first.
__device__ inline int64_t thread_index_from_last_block() {
  return (int64_t{gridDim.x - 1 - blockIdx.x} * blockDim.x) + threadIdx.x;
}

template <class Function>
__global__ void call_with_index(const __grid_constant__ Function function, int64_t count) {
  take_turn();
  const int64_t i = thread_index_from_last_block();
  if (i < count) function(i);
}

// Calls function(i) for every i below `count`, each on its own thread.
template <class Function>
void launch_for_each(Gpu device, int64_t count, const Function& function) {
  launch_grid(device, {.blocks = divide_up(count, kBlockThreads), .starts_early = true},
              call_with_index<Function>, function, count);
}

}  // namespace backreel::detail::gpu
