#include "cuda/runtime/grid.h"

#include <algorithm>
#include <array>

#include "cuda/runtime/gpu_runtime.h"
#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {

void launch_untyped(Gpu device, const Grid& grid, const void* kernel, const void** arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > kMaxBlocks) throw_cuda_error(cudaErrorInvalidConfiguration, "launch so large a kernel");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  GpuRuntime& runtime = GpuRuntime::of(device);
  config.stream = runtime.stream();
  std::array<cudaLaunchAttribute, 3> attributes{};
  const auto add_attribute = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  config.attrs = attributes.data();
  if (grid.pdl && runtime.supports_pdl()) {
    add_attribute(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (grid.cooperative) add_attribute(cudaLaunchAttributeCooperative).cooperative = 1;
  if (const size_t bytes = std::min<size_t>(grid.read_once_bytes, runtime.traits().access_window_bytes);
      bytes > 0) {
    add_attribute(cudaLaunchAttributeAccessPolicyWindow).accessPolicyWindow = {
        .base_ptr = const_cast<void*>(grid.read_once),
        .num_bytes = bytes,
        .hitRatio = 1,
        .hitProp = cudaAccessPropertyStreaming,
        .missProp = cudaAccessPropertyStreaming};
  }
  if (grid.shared_bytes > kMaxSharedBytesWithoutOptIn) {
    // Always the maximum: the limit belongs to the kernel, which another thread may launch with another size.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    runtime.traits().shared_bytes_per_block),
               "reserve shared memory");
  }
  check_cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)), "launch a kernel");
}

}  // namespace backreel::detail::gpu
