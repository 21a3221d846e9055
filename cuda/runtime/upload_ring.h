#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <mutex>

namespace backreel::detail::gpu {

// Asynchronous host-to-device copies, staged through a pinned double buffer. It waits only when the
// copies still queued fill both halves. Like the runtime that holds it, it is never destroyed.
class UploadRing {
 public:
  explicit UploadRing(cudaStream_t stream);

  void upload(void* destination, const void* host, size_t bytes);

 private:
  static constexpr size_t kHalfBytes = size_t{4} << 20U;

  struct Half {
    void* pinned = nullptr;
    cudaEvent_t drained = nullptr;
  };

  void switch_halves();

  cudaStream_t stream_;
  std::mutex mutex_;
  std::array<Half, 2> halves_;  // The first is being filled.
  size_t used_ = 0;
};

}  // namespace backreel::detail::gpu
