#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <limits>

#include "gpu_runtime.h"
#include "status.h"

namespace backreel::detail::gpu {

// Where a kernel has no reason to want another size.
constexpr int kBlockThreads = 256;
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();
constexpr size_t kSharedBytesWithoutAsking = 48 << 10;

struct Grid {
  int64_t blocks;
  int threads = kBlockThreads;
  size_t shared_bytes = 0;  // A kernel that asks for any declares no shared variables of a fixed size.
  // On sm_90, blocks may start while the previous kernel ends, and must wait for it themselves.
  bool starts_early = false;
  // Blocks that wait for each other need that. The launch fails if the GPU cannot hold them all.
  bool runs_at_once = false;
};

inline Grid thread_for_each(int64_t count) { return {.blocks = divide_up(count, kBlockThreads)}; }

template <class... Parameters, class... Arguments>
void launch_grid(Gpu device, const Grid& grid, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > kMaxBlocks) throw_cuda_error(cudaErrorInvalidConfiguration, "launch so large a kernel");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  GpuRuntime& runtime = GpuRuntime::of(device);
  config.stream = runtime.stream();
  cudaLaunchAttribute attributes[2] = {};
  const auto add_attribute = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  config.attrs = attributes;
  if (grid.starts_early) {
    add_attribute(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (grid.runs_at_once) add_attribute(cudaLaunchAttributeCooperative).cooperative = 1;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    // Always the most: the limit belongs to the kernel, which another thread may launch with another size.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    runtime.traits().shared_bytes_per_block),
               "reserve shared memory");
  }
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

__device__ inline int64_t thread_index() { return (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; }

template <class Function>
__global__ void call_with_index(const __grid_constant__ Function function, int64_t count) {
  const int64_t i = thread_index();
  if (i < count) function(i);
}

// Calls function(i) for every i below `count`, each on its own thread.
template <class Function>
void launch_for_each(Gpu device, int64_t count, const Function& function) {
  launch_grid(device, thread_for_each(count), call_with_index<Function>, function, count);
}

}  // namespace backreel::detail::gpu
