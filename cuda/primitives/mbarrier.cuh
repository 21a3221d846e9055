#pragma once

#include <cstdint>

#include "cuda/primitives/ptx.cuh"

// How warps and blocks wait for each other on sm_90. A Barrier's plain uses work on sm_80 too.
namespace backreel::detail::gpu::ptx {

__device__ inline int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where another block of the cluster keeps its copy of a shared variable.
__device__ inline uint32_t address_in_block(const void* own, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// True in one lane of a whole warp. Unlike a test of the lane, it tells the compiler that there is just one.
__device__ inline bool is_elected_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// A phase ends when all its arrivals, and all the bytes that they announced, are in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's cp_async calls have ended.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
                 : "memory");
  }

  // Sets another block's copy of `variable`, and arrives at its copy of this barrier.
  template <class T>
  __device__ void deliver(int rank, T& variable, const T& value) {
    static_assert(sizeof(T) % 16 == 0 && alignof(T) >= 16);
    const uint32_t barrier = address_in_block(this, rank);
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "n"(sizeof(T))
                 : "memory");
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; i += 4) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
              address_in_block(&variable, rank) + (4 * i)),
          "r"(barrier), "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3])
          : "memory");
    }
  }

  // Phases count from 0. Only the parity matters, and a new barrier has already ended phase -1.
  __device__ void wait_for_phase(unsigned phase) {
    asm volatile(
        "{ .reg .pred ended;\n"
#if __CUDA_ARCH__ >= 900
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#else
        "again: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#endif
        "@!ended bra again; }" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  __device__ bool has_ended_phase(unsigned phase) const {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(phase % 2)
        : "memory");
    return ended != 0;
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Must come between `init` and the sync_cluster after which other blocks use a barrier.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// It orders no memory, which spares a fence that would reach the whole GPU.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Among some of a block's warps. Number 0 belongs to __syncthreads.
template <int Threads>
__device__ void sync_threads(int barrier_number) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier_number), "n"(Threads) : "memory");
}

}  // namespace backreel::detail::gpu::ptx
