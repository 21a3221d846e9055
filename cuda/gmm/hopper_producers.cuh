#pragma once

#include "group_cursor.cuh"
#include "hopper_pipeline.cuh"

// The two warps that feed the Hopper kernel: one in each cluster picks tiles, and one in each block loads
// them.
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

// Each block loads its own columns of b, and every other box of the rows of a for both.
template <class T, bool BIsColumnMajor>
__device__ void load_tiles(const Job& job, Shared& shared) {
  constexpr int kSide = kBoxSide<T>;
  constexpr int kStepsToPickTile = 6;
  const int rank = ptx::rank_in_cluster();
  unsigned loaded = 0;
  for (unsigned count = 0;; ++count) {
    const Tile tile = shared.await_tile(count);
    if (tile.rows == 0) return;
    const ProductMaps& maps = job.maps(tile);
    const bool by_rows = tile.split == GmmKernel::Split::rows;
    const int a_boxes = (tile.rows + kSide - 1) / kSide;
    const int steps = step_count<T>(tile);

    const auto b_corner = [&](int box, int depth) {
      const int column = block_column(tile) + (box * kSide);
      if (!by_rows) return ragged_corner(depth, tile.depth_end, column);
      const int matrix = tile.group * job.group_step;
      return BIsColumnMajor ? corner_in_batch(matrix, column, depth) : corner_in_batch(matrix, depth, column);
    };
    const auto a_corner = [&](int box, int depth) {
      const int row = tile.row + (box * kSide);
      return by_rows ? ragged_corner(row, tile.row + tile.rows, depth)
                     : ragged_corner(depth, tile.depth_end, row);
    };

    for (int step = 0; step < steps; ++step, ++loaded) {
      if (step == max(steps - kStepsToPickTile, 0)) shared.tile_wanted.arrive();
      const int depth = tile.depth_begin + (step * kSide);
      Stage& stage = shared.stages[loaded % kStages];
      ptx::Barrier& filled = shared.filled[loaded % kStages];
      shared.emptied[loaded % kStages].wait_for_phase((loaded / kStages) - 1);
      filled.arrive_expecting(sizeof(stage.b) + (a_boxes * kBoxBytes<T>));
#pragma unroll
      for (int box = 0; box < kBlockColumns / kSide; ++box) {
        ptx::load_box(ptx::shared_address(stage.b) + (box * kBoxBytes<T>), maps.b, b_corner(box, depth),
                      filled);
      }
#pragma unroll 1
      for (int box = rank; box < a_boxes; box += kClusterBlocks) {
        ptx::load_box_for_cluster<kClusterBlocks>(ptx::shared_address(stage.a) + (box * kBoxBytes<T>), maps.a,
                                                  a_corner(box, depth), filled);
      }
    }
  }
}

}  // namespace backreel::detail::gpu::hopper
