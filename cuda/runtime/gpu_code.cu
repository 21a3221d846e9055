#include "cuda/runtime/gpu_code.h"

#include <backreel/error.h>

#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {
namespace {

__global__ void probe_kernel() {}

}  // namespace

int architecture_of_code_for(Gpu device) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  // There is none, or only PTX that the driver will not compile.
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorJitCompilationDisabled || status == cudaErrorJitCompilerNotFound ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    cudaDeviceProp gpu{};
    check_cuda(cudaGetDeviceProperties(&gpu, device.index), "describe the GPU");
    throw Error(why_no_code(device, (10 * gpu.major) + gpu.minor, BACKREEL_ARCHITECTURES));
  }
  check_cuda(status, "inspect a kernel");
  return attributes.ptxVersion;
}

}  // namespace backreel::detail::gpu
