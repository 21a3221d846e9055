#pragma once

#include <cuda_runtime_api.h>

namespace backreel::detail::gpu {

[[noreturn]] void throw_cuda_error(cudaError_t status, const char* action);

// `action` completes "could not ...".
inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_cuda_error(status, action);
}

}  // namespace backreel::detail::gpu
