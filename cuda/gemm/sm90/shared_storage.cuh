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
constexpr int kGatherWarps = 2;
constexpr int kBlockColumns = kTileColumns / kClusterBlocks;
static_assert(kBlockColumns == kConsumers * ptx::kWgmmaM && kMaxTileRows == ptx::kMaxWgmmaN);

using Accumulator = ptx::Accumulator<kMaxTileRows>;

// The K of one stage.
template <class T>
constexpr int kTileK = Box<T>::kColumns;

// An empty group takes one step too. Its boxes arrive as zeros, and so its gradient is written.
template <class T>
__device__ int steps_of(const Tile& tile) {
  return max((tile.k_end - tile.k_begin + kTileK<T> - 1) / kTileK<T>, 1);
}

// A kind of tile: the heights that it has code for are the multiples of RowStep, and its operands have these
// orders in shared memory.
template <int RowStep, ptx::Major A, ptx::Major B>
struct TileLayout {
  static constexpr int kRowStep = RowStep;
  static constexpr ptx::Major kA = A, kB = B;
};

// Calls body<N>() for the smallest multiple of Step that holds the rows, by a binary search. Each N has a
// loop of its own, since ptxas serialises the wgmmas of a loop that mixes them.
template <int Step, int Max, int Min = Step, class Body>
__device__ __forceinline__ void visit_smallest_height(int rows, const Body& body) {
  constexpr int kMiddle = (Min + Max) / 2 / Step * Step;
  if constexpr (Min == Max) {
    body.template operator()<Min>();
  } else if (rows <= kMiddle) {
    visit_smallest_height<Step, kMiddle, Min>(rows, body);
  } else {
    visit_smallest_height<Step, Max, kMiddle + Step>(rows, body);
  }
}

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
  ptx::Mbarrier transposed;  // A phase for each stage of a TF32 wgrad.

  __device__ void init_barriers(bool gathers) {
    for (ptx::Mbarrier& barrier : tile_ready) barrier.init(1);
    // A multicast load fills a stage in both blocks, so the consumers of both must release it.
    pipeline.init(1 + (gathers ? kGatherWarps * kWarpThreads : 0), kClusterBlocks * kConsumerWarps);
    tile_wanted.init(1);
    transposed.init(kConsumerThreads);
    ptx::fence_mbarrier_init();
  }

  // Each consumer warp calls it, once it has read the stage.
  __device__ void release(PipelineState<kStages> state) {
    if (lane_index() < kClusterBlocks) ptx::arrive_remote(pipeline.empty_barrier(state), lane_index());
  }

  __device__ const Tile& wait_for_tile(PipelineState<kQueuedTiles> queue) {
    tile_ready[queue.stage()].wait(queue.phase());
    return tiles[queue.stage()];
  }
};

__device__ inline int block_column(const Tile& tile) {
  return tile.column + (ptx::cluster_rank() * kBlockColumns);
}

// Where columns are tokens, a tile may have few. Its first 128 are then dealt to one warpgroup of each block,
// which runs twice as fast with the tensor cores to itself. This is counted from the tile's first.
__device__ inline int dealt_column(int warpgroup) {
  return ((warpgroup * kClusterBlocks) + ptx::cluster_rank()) * ptx::kWgmmaM;
}

__device__ inline void sync_warpgroup(int warpgroup) {
  ptx::named_barrier_sync<kWarpgroupThreads>(1 + warpgroup);
}

}  // namespace backreel::detail::gpu::gemm_sm90
