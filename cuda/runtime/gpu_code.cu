#include "cuda/runtime/gpu_code.h"

#include <backreel/error.h>

#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {
namespace {

__global__ void sample_of_portable_code() {}

}  // namespace

int architecture_of_code_for(Gpu device) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, sample_of_portable_code);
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
