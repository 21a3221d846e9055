#pragma once

#include "cuda/gemm/sm90/params.h"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"
#include "cuda/primitives/warp.cuh"

// What the warps of the Hopper kernel share: shared memory, and the rules for passing it round.
namespace backreel::detail::gpu::hopper {

constexpr int kConsumers = 2;  // Warpgroups.
constexpr int kConsumerThreads = kConsumers * ptx::kWarpgroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / kWarpThreads;
constexpr int kWarpgroupWarps = kConsumerWarps / kConsumers;
constexpr int kBlockColumns = kTileColumns / kClusterBlocks;
static_assert(kBlockColumns == kConsumers * ptx::kWgmmaSide && kMaxTileRows == ptx::kWidestWgmma);

constexpr int kSchedulerRank = 0;  // The block that picks the cluster's tiles.

constexpr int kStages = 4;
// Every tile takes a stage at least, and is announced only once the one before it is being loaded. So no
// announcement can overtake a reader, and none needs to be acknowledged.
constexpr int kAnnouncements = 2 * kStages;

// One box of depth.
struct Stage {
  std::byte b[kBlockColumns * kBoxLineBytes];
  std::byte a[kMaxTileRows * kBoxLineBytes];
};

constexpr int kOutSlots = 2;
using OutSlot = std::byte[kBoxBytes<uint16_t>];

struct alignas(1024) Shared {
  Stage stages[kStages];
  OutSlot out[kConsumers][kOutSlots];
  Tile tiles[kAnnouncements];
  ptx::Barrier announced[kAnnouncements];
  ptx::Barrier filled[kStages];
  ptx::Barrier emptied[kStages];  // By the consumers of both blocks, since a load fills both.
  ptx::Barrier tile_wanted;

  __device__ void init_barriers() {
    for (ptx::Barrier& barrier : announced) barrier.init(1);
    for (ptx::Barrier& barrier : filled) barrier.init(1);
    for (ptx::Barrier& barrier : emptied) barrier.init(kClusterBlocks * kConsumerWarps);
    tile_wanted.init(1);
    ptx::publish_barriers();
  }

  // The cluster's tiles count from 0.
  __device__ const Tile& await_tile(unsigned count) {
    announced[count % kAnnouncements].wait_for_phase(count / kAnnouncements);
    return tiles[count % kAnnouncements];
  }
};

// An empty group takes one step too. Its boxes arrive as zeros, and so its gradient is written.
template <class T>
__device__ int step_count(const Tile& tile) {
  return max((tile.depth_end - tile.depth_begin + kBoxSide<T> - 1) / kBoxSide<T>, 1);
}

__device__ inline int block_column(const Tile& tile) {
  return tile.column + (ptx::rank_in_cluster() * kBlockColumns);
}

__device__ inline int warp_in_warpgroup() { return warp_index() % kWarpgroupWarps; }
__device__ inline void sync_warpgroup(int warpgroup) {
  ptx::sync_threads<ptx::kWarpgroupThreads>(1 + warpgroup);
}
__device__ inline void sync_consumers() { ptx::sync_threads<kConsumerThreads>(1 + kConsumers); }

// Read from a lane, so that the compiler knows it to be the same throughout a warp.
__device__ inline int uniform_warp_index() { return from_lane(warp_index(), 0); }

}  // namespace backreel::detail::gpu::hopper
