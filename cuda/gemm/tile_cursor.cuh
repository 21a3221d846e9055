#pragma once

#include "cuda/gemm/group_cursor.cuh"

// Deals equal square tiles of all groups' outputs to a fixed grid, in turn.
namespace backreel::detail::gpu {

// What is left of a group's product from one tile's corner on.
__device__ inline Product corner_of(const GmmParams& params, const Product& product, int64_t row,
                                    int64_t column) {
  return {product.a_offset + params.a.offset(row, 0),
          product.b_offset + params.b.offset(0, column),
          product.out_offset + (row * product.n) + column,
          product.m - row,
          product.n - column,
          product.k};
}

// Finds tiles of Side x Side by number, for numbers that only go up.
template <int Side>
class TileCursor {
 public:
  __device__ explicit TileCursor(const GmmParams& params) : params_(params), groups_(params.groups) {}

  // False past the last tile.
  __device__ bool find(int64_t number, Product& tile) {
    TilePlace place;
    const auto count = [this](Range rows) { return tile_count(params_.product(0, rows)); };
    if (!groups_.find(number, count, place)) return false;
    tile = tile_of(params_.product(place.group, place.rows), place.number);
    return true;
  }

  // Enough blocks to fill the GPU, but no more than there can be tiles. One always runs, to check the sizes.
  static int64_t blocks(Gpu device, const GmmParams& params, int blocks_per_multiprocessor) {
    const Groups& groups = params.groups;
    const int64_t row_tiles = params.split == GmmParams::Split::rows
                                  ? (groups.rows / Side) + std::min(groups.count, groups.rows)
                                  : divide_up(params.m, Side) * groups.count;
    return std::clamp<int64_t>(row_tiles * divide_up(params.n, Side), 1,
                               GpuRuntime::of(device).traits().multiprocessors * blocks_per_multiprocessor);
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
    return corner_of(params_, product, (top + (within % height)) * Side, within / height * Side);
  }

  const GmmParams& params_;
  GroupCursor groups_;
};

}  // namespace backreel::detail::gpu
