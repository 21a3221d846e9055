#include "cuda/runtime/status.h"

#include <backreel/error.h>

#include "core/util/message.h"

namespace backreel::detail::gpu {

void throw_cuda_error(cudaError_t status, const char* action) {
  cudaGetLastError();  // Clears it, or the next unrelated check would find it.
  const std::string text = message("cuda: could not ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(text);
  throw Error(text);
}

}  // namespace backreel::detail::gpu
