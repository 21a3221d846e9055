#pragma once

#include <cuda/ptx>

#include <cstdint>

#include "cuda/primitives/ptx.cuh"

namespace backreel::detail::gpu::ptx {

// An mbarrier in shared memory. A phase completes when all its arrivals, and all the bytes that they expect,
// are in. Only expecting bytes needs sm_90.
class Mbarrier {
 public:
  __device__ void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  // Arrives once this thread's cp.async copies have landed. CUDA 12.5's cuda::ptx lacks it.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
  }

  // Makes this phase wait for that many more bytes. CUDA 12.5's cuda::ptx lacks it too.
  __device__ void expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expect_tx(uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &state_, bytes);
  }

  // Phases count from 0. Only the parity matters, and a new barrier has already completed phase -1.
  __device__ bool test(uint32_t phase) { return cuda::ptx::mbarrier_test_wait_parity(&state_, phase % 2); }
  __device__ void wait(uint32_t phase) {
#if __CUDA_ARCH__ >= 900
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, phase % 2)) continue;
#else
    while (!test(phase)) continue;
#endif
  }

  __device__ uint64_t* handle() { return &state_; }

 private:
  uint64_t state_;
};

}  // namespace backreel::detail::gpu::ptx
