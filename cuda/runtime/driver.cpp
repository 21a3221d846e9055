#include "cuda/runtime/driver.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <iostream>

#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/util/fork.h"
#include "cuda/runtime/per_gpu.h"
#include "cuda/runtime/status.h"

namespace backreel::detail {
namespace gpu {
namespace {

constexpr Checks check("cuda");

constinit int fork_depth_of_driver = 0;

// These two fail only while the program ends, and then so does the call that needs the context.
CUcontext current_context() {
  static auto* const get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  get(&context);
  return context;
}

void make_context_current(CUcontext context) {
  static auto* const set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  set(context);
}

// The context that the CUDA runtime uses.
CUcontext start_primary_context(Gpu gpu) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUresult status = driver_function<decltype(cuDeviceGet)>("cuDeviceGet")(&device, gpu.index);
  if (status == CUDA_SUCCESS) {
    status =
        driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain")(&context, device);
  }
  check_cuda(static_cast<cudaError_t>(status), "start the GPU");  // Both APIs use the same codes.
  return context;
}

}  // namespace

void throw_cuda_error(cudaError_t status, const char* action) {
  cudaGetLastError();  // Clears it, or the next unrelated check would find it.
  const std::string text = message("cuda: could not ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(text);
  throw Error(text);
}

void* find_in_driver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = driver != nullptr ? dlsym(driver, name) : nullptr;
  check.that(function != nullptr, "the NVIDIA driver lacks ", name);
  return function;
}

void refuse_gpus_after_fork() {
  check.that(fork_depth() == fork_depth_of_driver,
             "a forked process cannot use a GPU once its parent has started CUDA. Use the CPU there, or fork "
             "before the first call that looks for a GPU");
}

}  // namespace gpu

const GpuContext& gpu_context(Gpu gpu) {
  return gpu::once_per_gpu(gpu, [gpu] {
    return new GpuContext{.primary = gpu::start_primary_context(gpu),
                          .is_default = gpu.index == 0,
                          .current = gpu::current_context,
                          .make_current = gpu::make_context_current};
  });
}

GpuSearch find_gpus() {
  gpu::fork_depth_of_driver = fork_depth();
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return {.count = count, .why_none = ""};
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  cudaGetLastError();
  if (driver_version == 0 || status == cudaErrorStubLibrary) {
    return {.why_none = "no NVIDIA driver was found"};
  }
  if (status == cudaSuccess || status == cudaErrorNoDevice) return {.why_none = "the driver lists no device"};

  // Whoever has a driver expects the GPU, and Device::best() would say nothing.
  const std::string why = status == cudaErrorInsufficientDriver
                              ? gpu::why_driver_is_too_old(driver_version, CUDART_VERSION)
                              : message("the NVIDIA driver did not start: ", cudaGetErrorString(status));
  std::cerr << message("backreel: no GPU can be used, because ", why, ".\n");
  return {.why_none = why};
}

}  // namespace backreel::detail
