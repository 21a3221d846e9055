#pragma once

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/gemm/gmm_params.h"

namespace backreel::detail::gpu {

// A tile's group, and its index among that group's tiles.
struct TileInGroup {
  int64_t group;
  Range rows;
  int64_t index;
};

// Finds the group of a tile, for tile indices that only go up. Blocks read the sizes themselves, so the host
// never needs them and there is no set-up launch. A warp keeps its own copy, and looks at 32 groups at a
// time. On the way it checks the sizes, and clips them to the rows there are.
class GroupCursor {
 public:
  __device__ explicit GroupCursor(const Groups& groups) : groups_(groups) {}

  // `tile_count` takes a group's rows. False past the last tile.
  template <class TileCount>
  __device__ bool find(int64_t index, const TileCount& tile_count, TileInGroup& place) {
    for (; first_group_ < groups_.count; first_group_ += kWarpThreads) {
      const int64_t group = first_group_ + lane_index();
      const int64_t size = group < groups_.count ? groups_.size(group) : 0;
      const int64_t end = Groups::add(rows_before_, inclusive_scan(size, Groups::add));
      // Not `end - size`, which is too small once the sum has saturated.
      const int64_t end_below = __shfl_up_sync(kFullMask, end, 1);
      const Range rows{std::min(lane_index() == 0 ? rows_before_ : end_below, groups_.rows),
                       std::min(end, groups_.rows)};
      const int64_t tiles = group < groups_.count ? tile_count(rows) : 0;
      const int64_t tiles_through = tiles_before_ + inclusive_sum(tiles);

      if (const unsigned past = __ballot_sync(kFullMask, index < tiles_through); past != 0) {
        const int lane = __ffs(past) - 1;
        place = {first_group_ + lane,
                 {warp_shuffle(rows.begin, lane), warp_shuffle(rows.end, lane)},
                 index - warp_shuffle(tiles_through - tiles, lane)};
        return true;
      }
      rows_before_ = warp_shuffle(end, kWarpThreads - 1);
      tiles_before_ = warp_shuffle(tiles_through, kWarpThreads - 1);
    }
    if (blockIdx.x == 0 && lane_index() == 0) groups_.check_total(rows_before_);
    return false;
  }

  // Goes back to the first group for another pass. The indices carry on.
  __device__ void rewind() { first_group_ = rows_before_ = 0; }

  __device__ int64_t tiles_passed() const { return tiles_before_; }

 private:
  const Groups& groups_;
  int64_t first_group_ = 0, rows_before_ = 0, tiles_before_ = 0;
};

}  // namespace backreel::detail::gpu
