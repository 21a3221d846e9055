#pragma once

#include "gmm_kernel.h"
#include "launch.cuh"
#include "warp.cuh"

// Deals the output tiles of all groups to a fixed grid. Blocks read the group sizes themselves, so the host
// never needs them and each product is one launch.
namespace backreel::detail::gpu {

// What is left of a group's product from one tile's corner on.
__device__ inline Product corner_of(const GmmKernel& kernel, const Product& product, int64_t row,
                                    int64_t column) {
  return {product.a_offset + kernel.a.offset(row, 0),
          product.b_offset + kernel.b.offset(0, column),
          product.out_offset + (row * product.n) + column,
          product.m - row,
          product.n - column,
          product.k};
}

// Finds tiles of Side x Side by number, for numbers that only go up. Every warp keeps its own copy, and
// looks at 32 groups at a time. On the way it checks the sizes, and clips them to the rows there are.
template <int Side>
class TileCursor {
 public:
  __device__ explicit TileCursor(const GmmKernel& kernel) : kernel_(kernel) {}

  // False past the last tile.
  __device__ bool find(int64_t number, Product& tile) {
    const Groups& groups = kernel_.groups;
    for (; first_group_ < groups.count; first_group_ += kWarpThreads) {
      const int64_t group = first_group_ + lane_index();
      const int64_t size = group < groups.count ? groups.size(group) : 0;
      const int64_t end = Groups::add(rows_before_, inclusive_scan(size, Groups::add));
      const Range rows{std::min(end - size, groups.rows), std::min(end, groups.rows)};
      const int64_t tiles = group < groups.count ? tile_count(kernel_.product(group, rows)) : 0;
      const int64_t tiles_through = tiles_before_ + inclusive_sum(tiles);

      if (const unsigned past = __ballot_sync(kWholeWarp, number < tiles_through); past != 0) {
        const int lane = __ffs(past) - 1;
        const Product product =
            kernel_.product(first_group_ + lane, {from_lane(rows.begin, lane), from_lane(rows.end, lane)});
        tile = tile_of(product, number - from_lane(tiles_through - tiles, lane));
        return true;
      }
      rows_before_ = from_lane(end, kWarpThreads - 1);
      tiles_before_ = from_lane(tiles_through, kWarpThreads - 1);
    }
    if (thread_index() == 0) groups.check_total(rows_before_);
    return false;
  }

  // Enough blocks to fill the GPU, but no more than there can be tiles. One always runs, to check the sizes.
  static int64_t blocks(Gpu device, const GmmKernel& kernel, int blocks_per_multiprocessor) {
    const Groups& groups = kernel.groups;
    const int64_t row_tiles = kernel.split == GmmKernel::Split::rows
                                  ? (groups.rows / Side) + std::min(groups.count, groups.rows)
                                  : divide_up(kernel.m, Side) * groups.count;
    return std::clamp<int64_t>(row_tiles * divide_up(kernel.n, Side), 1,
                               GpuRuntime::of(device).multiprocessors() * blocks_per_multiprocessor);
  }

 private:
  static __device__ int64_t tile_count(const Product& product) {
    return divide_up(product.m, Side) * divide_up(product.n, Side);
  }

  // Tiles go down bands a few high, so that those in flight together share both operands in L2.
  __device__ Product tile_of(const Product& product, int64_t number) const {
    constexpr int64_t kBand = 8;
    const int64_t per_band = kBand * divide_up(product.n, Side);
    const int64_t top = number / per_band * kBand;
    const int64_t height = std::min(divide_up(product.m, Side) - top, int64_t{kBand});
    const int64_t within = number % per_band;
    return corner_of(kernel_, product, (top + (within % height)) * Side, within / height * Side);
  }

  const GmmKernel& kernel_;
  int64_t first_group_ = 0, rows_before_ = 0, tiles_before_ = 0;
};

// For f16 and bf16.
void launch_gmm_on_tensor_cores(Gpu device, const GmmKernel& kernel);

}  // namespace backreel::detail::gpu
