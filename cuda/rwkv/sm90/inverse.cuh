#pragma once

#include "cuda/rwkv/sm90/split.cuh"

// The inverse of I - L, for a strictly lower triangular L of 32 rows. Substitution is stable where the powers
// of L are not: with one key repeated, those reach 10^8 and cancel.
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr int kInverseWarps = 2;

// For a block of 16 rows in one warp's accumulator, in f32. From the last column back, each finished column
// of the inverse is added to the earlier ones.
__device__ __forceinline__ void invert_block(float (&inverse)[8], const float (&lower)[8]) {
  const int lane = unhoisted(lane_index());
#pragma unroll
  for (int i = 0; i < 8; ++i)
    inverse[i] = (lane / 4) + row_step(i) == (2 * (lane % 4)) + column_step(i) ? 1 : 0;
#pragma unroll
  for (int pivot = 15; pivot > 0; --pivot) {
    const int half = pivot / 8;
    float row[4];
#pragma unroll
    for (int i = 0; i < 2 * (half + 1); ++i) {
      row[i] = warp_shuffle(lower[(4 * (i / 2)) + (2 * half) + (i % 2)], (4 * (pivot % 8)) + (lane % 4));
    }
#pragma unroll
    for (int rows = half; rows < 2; ++rows) {
      const float finished =
          __shfl_sync(kFullMask, inverse[(4 * half) + (2 * rows) + (pivot % 2)], pivot % 8 / 2, 4);
#pragma unroll
      for (int i = 0; i < 2 * (half + 1); ++i) {
        float& element = inverse[(4 * (i / 2)) + (2 * rows) + (i % 2)];
        element = fmaf(finished, row[i], element);
      }
    }
  }
}

// `left` times the block of 16 rows in the tile's first columns.
__device__ __forceinline__ auto times_block(const Split<Packed<BFloat16, 16>>& left, const SplitTile& tile,
                                            int first_row) {
  const auto right = tile.ldmatrix<true>(swizzled_offset(first_row + (lane_index() % 16), lane_index() / 16));
  float product[8] = {};
  multiply_in_warp(product, {left.hi.slices[0], left.lo.slices[0]}, right, 0, 1);
  multiply_in_warp(product + 4, {left.hi.slices[0], left.lo.slices[0]}, right, 2, 3);
  return split<16>(product);
}

// Replaces L in the tile's corner. The first two warps call it, each with the rows that it has stored there.
// They invert a diagonal block each, and the block below those is T22 L21 T11.
__device__ __forceinline__ void invert(SplitTile& tile, const float* rows) {
  const int warp = uniform_warp_index();
  float lower[8], inverse[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) lower[i] = warp == 0 ? rows[i] : rows[8 + i];
  invert_block(inverse, lower);
  auto product = split<16>(inverse);
  __syncwarp();
  tile.store(16 * warp, product);
  if (warp == 1) product = times_block(product, tile, 16);
  ptx::named_barrier_sync<kInverseWarps * kWarpThreads>(1);
  if (warp == 1) tile.store(0, times_block(product, tile, 0));
}

}  // namespace backreel::detail::gpu::rwkv_sm90
