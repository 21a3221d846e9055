#pragma once

#include "cuda/gemm/sm90/params.h"
#include "cuda/primitives/pipeline.cuh"
#include "cuda/primitives/sm90/cluster.cuh"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

// What the warps of the Hopper kernel share: its sizes, its shared memory and its barriers.
namespace backreel::detail::gpu::gemm_sm90 {

constexpr int kConsumers = 2;  // Warpgroups.
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kBlockColumns = kTileColumns / kClusterBlocks;
static_assert(kBlockColumns == kConsumers * ptx::kWgmmaM && kMaxTileRows == ptx::kMaxWgmmaN);

using Accumulator = ptx::Accumulator<kMaxTileRows>;

// The K of one stage.
template <class T>
constexpr int kTileK = Box<T>::kColumns;

constexpr int kSchedulerRank = 0;  // The block that picks the cluster's tiles.

constexpr int kStages = 4;
// Every tile takes a stage at least, and is published only once the one before it is being loaded. So the
// scheduler cannot overtake a reader, and its queue needs no empty barriers.
constexpr int kQueuedTiles = 2 * kStages;

struct Stage {
  std::byte b[kBlockColumns * kSwizzleBytes];
  std::byte a[kMaxTileRows * kSwizzleBytes];
};

constexpr int kStagingBuffers = 2;
using StagingBuffer = std::byte[Box<Half>::kBytes];

struct alignas(kTileAlignment) SharedStorage {
  Stage stages[kStages];
  StagingBuffer out[kConsumers][kStagingBuffers];
  Tile tiles[kQueuedTiles];
  ptx::Mbarrier tile_ready[kQueuedTiles];
  Pipeline<kStages> pipeline;
  ptx::Mbarrier tile_wanted;

  __device__ void init_barriers() {
    for (ptx::Mbarrier& barrier : tile_ready) barrier.init(1);
    // A multicast load fills a stage in both blocks, so the consumers of both must release it.
    pipeline.init(1, kClusterBlocks * kConsumerWarps);
    tile_wanted.init(1);
    ptx::fence_mbarrier_init();
  }

  __device__ const Tile& wait_for_tile(PipelineState<kQueuedTiles> queue) {
    tile_ready[queue.stage()].wait(queue.phase());
    return tiles[queue.stage()];
  }
};

__device__ inline int block_column(const Tile& tile) {
  return tile.column + (ptx::cluster_rank() * kBlockColumns);
}

__device__ inline void sync_warpgroup(int warpgroup) {
  ptx::named_barrier_sync<kWarpgroupThreads>(1 + warpgroup);
}
__device__ inline void sync_consumers() { ptx::named_barrier_sync<kConsumerThreads>(1 + kConsumers); }

}  // namespace backreel::detail::gpu::gemm_sm90
