#pragma once

#include "cuda/primitives/mbarrier.cuh"
#include "cuda/primitives/sm90/tensor_map.h"

// Copies of whole boxes between global and shared memory, each started by one thread.
namespace backreel::detail::gpu::ptx {

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// This and the next fetch into L2. Both arguments are multiples of 16.
__device__ inline void prefetch_bytes(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

__device__ inline void prefetch_box(const TensorMap& map, const BoxCorner& corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3])
               : "memory");
}

// Adjacent bytes need no map. Addresses and size are multiples of 16.
__device__ inline void load_bytes(uint32_t destination, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Whatever lies outside the tensor arrives as zeros, and counts toward the barrier's bytes all the same.
__device__ inline void load_box(uint32_t destination, const TensorMap& map, const BoxCorner& corner,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(barrier.address())
      : "memory");
}

// One read fills the same place, and signals the same barrier, in each of the cluster's blocks.
template <int Blocks>
__device__ void load_box_for_cluster(uint32_t destination, const TensorMap& map, const BoxCorner& corner,
                                     Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(barrier.address()),
      "h"(static_cast<uint16_t>((1 << Blocks) - 1))
      : "memory");
}

// Whatever lies outside the tensor is dropped.
__device__ inline void store_box(const TensorMap& map, const BoxCorner& corner, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
      "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(source)
      : "memory");
}

// Closes a batch of this thread's stores.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the newest `Pending` batches have read their sources.
template <int Pending>
__device__ void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// A thread's own writes to shared memory reach box copies and wgmma only through this.
__device__ inline void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace backreel::detail::gpu::ptx
