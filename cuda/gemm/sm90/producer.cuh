#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

// The thread in each block of the Hopper kernel that fills the stages.
namespace backreel::detail::gpu::hopper {

// Where the boxes of one tile lie, at each step of its depth. A block takes its own columns of b, and every
// other box of the rows of a, for both blocks.
template <class T, bool BIsColumnMajor>
class TileBoxes {
 public:
  __device__ TileBoxes(const Job& job, const Tile& tile)
      : operands_(job.operands(tile)), tile_(tile), matrix_(tile.group * job.group_step) {}

  __device__ void load(int step, Stage& stage, ptx::Barrier& filled) const {
    filled.arrive_expecting(sizeof(stage.b) + (a_boxes() * kBoxBytes<T>));
    for_each_of_b(step, [&](int offset, const BoxCorner& corner) {
      ptx::load_box(ptx::shared_address(stage.b) + offset, operands_.b, corner, filled);
    });
    for_each_of_a(step, [&](int offset, const BoxCorner& corner) {
      ptx::load_box_for_cluster<kClusterBlocks>(ptx::shared_address(stage.a) + offset, operands_.a, corner,
                                                filled);
    });
  }

  // Only one of the tiles that share a box asks for it. If all did, the requests would crowd out the loads.
  __device__ void prefetch(int step) const {
    if (tile_.is_top_of_band) {
      for_each_of_b(step, [&](int, const BoxCorner& corner) { ptx::prefetch_box(operands_.b, corner); });
    }
    if (tile_.column == 0) {
      for_each_of_a(step, [&](int, const BoxCorner& corner) { ptx::prefetch_box(operands_.a, corner); });
    }
  }

 private:
  static constexpr int kSide = kBoxSide<T>;

  __device__ bool is_by_rows() const { return tile_.split == GmmParams::Split::rows; }
  __device__ int a_boxes() const { return (tile_.rows + kSide - 1) / kSide; }
  __device__ int depth_at(int step) const { return tile_.depth_begin + (step * kSide); }

  template <class Visit>
  __device__ void for_each_of_a(int step, const Visit& visit) const {
#pragma unroll 1
    for (int box = ptx::rank_in_cluster(); box < a_boxes(); box += kClusterBlocks) {
      const int row = tile_.row + (box * kSide);
      visit(box * kBoxBytes<T>, is_by_rows() ? ragged_corner(row, tile_.row + tile_.rows, depth_at(step))
                                             : ragged_corner(depth_at(step), tile_.depth_end, row));
    }
  }

  template <class Visit>
  __device__ void for_each_of_b(int step, const Visit& visit) const {
    const int depth = depth_at(step);
#pragma unroll
    for (int box = 0; box < kBlockColumns / kSide; ++box) {
      const int column = block_column(tile_) + (box * kSide);
      const BoxCorner in_matrix =
          BIsColumnMajor ? corner_in_batch(matrix_, column, depth) : corner_in_batch(matrix_, depth, column);
      visit(box * kBoxBytes<T>, is_by_rows() ? in_matrix : ragged_corner(depth, tile_.depth_end, column));
    }
  }

  const Operands& operands_;
  Tile tile_;
  int matrix_;
};

template <class T, bool BIsColumnMajor>
__device__ void load_tiles(const Job& job, Shared& shared) {
  constexpr int kStepsToPickTile = 6;
  constexpr int kStepsOfPrefetch = 2;
  unsigned loaded = 0;
  const auto await_free_stage = [&] {
    shared.emptied[loaded % kStages].wait_for_phase((loaded / kStages) - 1);
  };
  for (unsigned count = 0;; ++count) {
    const Tile tile = shared.await_tile(count);
    if (tile.rows == 0) break;
    const TileBoxes<T, BIsColumnMajor> boxes(job, tile);
    const int steps = step_count<T>(tile);
    for (int step = 0; step < steps; ++step, ++loaded) {
      if (ptx::rank_in_cluster() == kSchedulerRank && step == max(steps - kStepsToPickTile, 0))
        shared.tile_wanted.arrive();
      await_free_stage();
      boxes.load(step, shared.stages[loaded % kStages], shared.filled[loaded % kStages]);
      if (step + kStepsOfPrefetch < steps) boxes.prefetch(step + kStepsOfPrefetch);
    }
  }
  // The block must still be there when the other one's last signals arrive.
  for (int i = 0; i < kStages; ++i, ++loaded) await_free_stage();
}

}  // namespace backreel::detail::gpu::hopper
