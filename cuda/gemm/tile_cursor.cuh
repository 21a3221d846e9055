#pragma once

#include "cuda/gemm/group_cursor.cuh"

// The static tile scheduler of the plain and portable kernels: a persistent grid takes equal square tiles of
// all groups' outputs, round robin.
namespace backreel::detail::gpu {

// What is left of a group's GEMM from one tile's corner on.
__device__ inline GemmProblem corner_of(const GmmParams& params, const GemmProblem& problem, int64_t row,
                                        int64_t column) {
  return {problem.a_offset + params.a.offset(row, 0),
          problem.b_offset + params.b.offset(0, column),
          problem.out_offset + (row * problem.n) + column,
          problem.m - row,
          problem.n - column,
          problem.k};
}

// Finds tiles of Side x Side by index, for indices that only go up.
template <int Side>
class TileCursor {
 public:
  __device__ explicit TileCursor(const GmmParams& params) : params_(params), groups_(params.groups) {}

  // False past the last tile.
  __device__ bool find(int64_t index, GemmProblem& tile) {
    TileInGroup place;
    const auto count = [this](Range rows) { return tile_count(params_.problem(0, rows)); };
    if (!groups_.find(index, count, place)) return false;
    tile = tile_of(params_.problem(place.group, place.rows), place.index);
    return true;
  }

  // Enough blocks to fill the GPU, but no more than there can be tiles. One always runs, to check the sizes.
  static int64_t blocks(Gpu device, const GmmParams& params, int blocks_per_sm) {
    const Groups& groups = params.groups;
    const int64_t row_tiles = params.grouping == Grouping::m
                                  ? (groups.rows / Side) + std::min(groups.count, groups.rows)
                                  : divide_up(params.m, Side) * groups.count;
    return std::clamp<int64_t>(row_tiles * divide_up(params.n, Side), 1,
                               traits_of(device).multiprocessors * blocks_per_sm);
  }

 private:
  static __device__ int64_t tile_count(const GemmProblem& problem) {
    return divide_up(problem.m, Side) * divide_up(problem.n, Side);
  }

  // Tiles are rasterized down bands a few tiles high, so that those in flight together share both operands in
  // L2.
  __device__ GemmProblem tile_of(const GemmProblem& problem, int64_t index) const {
    constexpr int64_t kBand = 8;
    const int64_t per_band = kBand * divide_up(problem.n, Side);
    const int64_t top = index / per_band * kBand;
    const int64_t height = std::min(divide_up(problem.m, Side) - top, int64_t{kBand});
    const int64_t within = index % per_band;
    return corner_of(params_, problem, (top + (within % height)) * Side, within / height * Side);
  }

  const GmmParams& params_;
  GroupCursor groups_;
};

}  // namespace backreel::detail::gpu
