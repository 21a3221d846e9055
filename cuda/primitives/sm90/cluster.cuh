#pragma once

#include "cuda/primitives/mbarrier.cuh"

// Thread block clusters, and their distributed shared memory.
namespace backreel::detail::gpu::ptx {

__device__ inline int cluster_rank() { return static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()); }

// Must come between an mbarrier's `init` and the cluster_sync_relaxed after which other blocks use it.
__device__ inline void fence_mbarrier_init() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

// It orders no memory, and so spares a GPU-wide fence.
__device__ inline void cluster_sync_relaxed() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

// Where another block of the cluster keeps its copy of a shared variable.
__device__ inline uint32_t mapa(const void* own, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// cuda::ptx arrives at another block only with a release at cluster scope, which emits a GPU-wide fence.
__device__ inline void arrive_remote(Mbarrier& barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(&barrier, rank)) : "memory");
}

// Sets block `rank`'s copy of `variable`, and arrives at its copy of the barrier.
template <class T>
__device__ void st_async(T& variable, const T& value, Mbarrier& barrier, int rank) {
  static_assert(sizeof(T) % 16 == 0 && alignof(T) >= 16);
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(mapa(&barrier, rank)),
               "n"(sizeof(T))
               : "memory");
  uint32_t words[sizeof(T) / 16][4];
  memcpy(words, &value, sizeof(T));
  auto* const remote = static_cast<uint32_t*>(__cluster_map_shared_rank(&variable, rank));
  auto* const remote_barrier = static_cast<uint64_t*>(__cluster_map_shared_rank(&barrier, rank));
#pragma unroll
  for (int i = 0; i < sizeof(T) / 16; ++i) cuda::ptx::st_async(remote + (4 * i), words[i], remote_barrier);
}

}  // namespace backreel::detail::gpu::ptx
