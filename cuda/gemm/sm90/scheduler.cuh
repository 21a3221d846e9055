#pragma once

#include "cuda/gemm/group_cursor.cuh"
#include "cuda/gemm/sm90/shared_storage.cuh"

// The Hopper kernel's dynamic tile scheduler: one warp in each cluster.
namespace backreel::detail::gpu::gemm_sm90 {

// Tiles differ in cost, so clusters take their indices from an atomic counter, as late as they can. Who
// computes a tile has no effect on its bits.
template <class Gemm>
__device__ void schedule_tiles(const Gemm& gemm, SharedStorage& shared) {
  const auto& schedule = gemm.schedule;
  GroupCursor cursor(gemm.groups);
  Pass pass = schedule.first_pass();
  int64_t index = blockIdx.x / kClusterBlocks;
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    Tile tile{};
    for (; pass != schedule.end_pass(); pass = next(pass), cursor.rewind()) {
      TileInGroup place;
      if (!cursor.find(index, [&](Range rows) { return schedule.tile_count(pass, rows); }, place)) continue;
      tile = schedule.tile(pass, static_cast<int>(place.group), place.rows, static_cast<int>(place.index));
      break;
    }
    if (lane_index() < kClusterBlocks) {
      ptx::st_async(shared.tiles[queue.stage()], tile, shared.tile_ready[queue.stage()], lane_index());
    }
    if (tile.rows == 0) break;

    shared.tile_wanted.wait(queue.count);
    if (lane_index() == 0) index = gemm.clusters + static_cast<int64_t>(atomicAdd(gemm.tile_counter, 1));
    index = warp_shuffle(index, 0);
  }
  // One index is taken after each tile. The cluster that took the last resets the counter for the next
  // launch.
  if (index == gemm.clusters + cursor.tiles_passed() - 1) *gemm.tile_counter = 0;
}

}  // namespace backreel::detail::gpu::gemm_sm90
