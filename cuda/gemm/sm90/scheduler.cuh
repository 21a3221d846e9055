#pragma once

#include "cuda/gemm/group_cursor.cuh"
#include "cuda/gemm/sm90/shared_storage.cuh"

// The warp in each cluster of the Hopper kernel that picks its tiles.
namespace backreel::detail::gpu::hopper {

// Tiles differ in cost, so clusters draw them from a counter, as late as they can. Who computes a tile has no
// effect on its bits.
__device__ inline void announce_tiles(const Job& job, Shared& shared) {
  const Schedule& schedule = job.schedule;
  GroupCursor cursor(job.groups);
  Pass pass = schedule.first_pass();
  int64_t number = blockIdx.x / kClusterBlocks;
  for (unsigned count = 0;; ++count) {
    Tile tile{};
    for (; pass != schedule.end_pass(); pass = next(pass), cursor.rewind()) {
      TilePlace place;
      if (!cursor.find(number, [&](Range rows) { return schedule.tile_count(pass, rows); }, place)) continue;
      tile = schedule.tile(pass, static_cast<int>(place.group), place.rows, static_cast<int>(place.number));
      break;
    }
    if (lane_index() < kClusterBlocks) {
      shared.announced[count % kAnnouncements].deliver(lane_index(), shared.tiles[count % kAnnouncements],
                                                       tile);
    }
    if (tile.rows == 0) break;

    shared.tile_wanted.wait_for_phase(count);
    if (lane_index() == 0) number = job.clusters + static_cast<int64_t>(atomicAdd(job.ticket_counter, 1));
    number = from_lane(number, 0);
  }
  // One number is drawn after each tile, so this is the last.
  if (number == job.clusters + cursor.tiles_passed() - 1) *job.ticket_counter = 0;
}

}  // namespace backreel::detail::gpu::hopper
