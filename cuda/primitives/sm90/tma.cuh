#pragma once

#include "cuda/primitives/mbarrier.cuh"
#include "cuda/primitives/sm90/tensor_map.h"

// TMA copies between global and shared memory, each issued by one thread. A load adds its bytes to an
// mbarrier's transaction count. cuda::ptx has no prefetches.
namespace backreel::detail::gpu::ptx {

using cuda::ptx::space_cluster;
using cuda::ptx::space_global;

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// This and the next fetch into L2. Both arguments are multiples of 16.
__device__ inline void bulk_prefetch(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

__device__ inline void tma_prefetch(const CUtensorMap& map, const TmaCoordinates& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

// Contiguous bytes need no map. Addresses and size are multiples of 16.
__device__ inline void bulk_load(void* destination, const void* source, int bytes, Mbarrier& barrier) {
  cuda::ptx::cp_async_bulk(space_cluster, space_global, destination, source, bytes, barrier.handle());
}

// Whatever lies outside the tensor arrives as zeros, and counts toward the barrier's bytes all the same.
__device__ inline void tma_load(void* tile, const CUtensorMap& map, const TmaCoordinates& at,
                                Mbarrier& barrier) {
  cuda::ptx::cp_async_bulk_tensor(space_cluster, space_global, tile, &map, {at[0], at[1], at[2], at[3]},
                                  barrier.handle());
}

__device__ inline void tma_load(void* tile, const CUtensorMap& map, const std::array<int, 5>& at,
                                Mbarrier& barrier) {
  cuda::ptx::cp_async_bulk_tensor(space_cluster, space_global, tile, &map,
                                  {at[0], at[1], at[2], at[3], at[4]}, barrier.handle());
}

// One read fills the same place, and signals the same barrier, in each of the cluster's blocks.
template <int Blocks>
__device__ void tma_load_multicast(void* tile, const CUtensorMap& map, const TmaCoordinates& at,
                                   Mbarrier& barrier) {
  cuda::ptx::cp_async_bulk_tensor(space_cluster, space_global, tile, &map, {at[0], at[1], at[2], at[3]},
                                  barrier.handle(), uint16_t{(1 << Blocks) - 1});
}

// Whatever lies outside the tensor is dropped.
__device__ inline void tma_store(const CUtensorMap& map, const TmaCoordinates& at, const void* tile) {
  cuda::ptx::cp_async_bulk_tensor(space_global, cuda::ptx::space_shared, &map, {at[0], at[1], at[2], at[3]},
                                  tile);
}

__device__ inline void tma_store(const CUtensorMap& map, const std::array<int, 5>& at, const void* tile) {
  cuda::ptx::cp_async_bulk_tensor(space_global, cuda::ptx::space_shared, &map,
                                  {at[0], at[1], at[2], at[3], at[4]}, tile);
}

__device__ inline void bulk_store(void* destination, const void* source, int bytes) {
  cuda::ptx::cp_async_bulk(space_global, cuda::ptx::space_shared, destination, source, bytes);
}

// L2 does the additions, and flushes subnormals. Callers must take turns, or the order of the sum varies.
__device__ inline void bulk_add(float* destination, const float* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

__device__ inline void tma_store_commit() { cuda::ptx::cp_async_bulk_commit_group(); }

// Waits until all but this thread's newest `Pending` groups of stores have read their shared memory.
template <int Pending>
__device__ void tma_store_wait() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Pending>{});
}

// Waits until this thread's stores have been written, so that a release can publish them.
__device__ inline void tma_store_complete() { cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{}); }

// Orders TMA's accesses to global memory with an acquire before it, or a release after it.
__device__ inline void fence_proxy_async_global() { cuda::ptx::fence_proxy_async(space_global); }

// A thread's own writes to shared memory reach TMA and wgmma only through this.
__device__ inline void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace backreel::detail::gpu::ptx
