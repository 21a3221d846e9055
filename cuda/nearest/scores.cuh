#pragma once

#include "cuda/nearest/shared_storage.cuh"

// A lane's scores for one tile of points, as the tensor cores leave them in its registers.
namespace backreel::detail::gpu::search {

// Four adjacent lanes share each query, and a lane has a share of two.
constexpr int kQueryLanes = 4;
constexpr int kLaneQueries = 2;
constexpr int kLaneScores = kPackedTileRows / kQueryLanes;

// Score i of the lane's query q, and its point.
template <class Sums>
__device__ float& score_of(Sums& sums, int q, int i) {
  return sums[(4 * (i / 2)) + (2 * q) + (i % 2)];
}
__device__ inline int point_of(int tile, int i) {
  return (tile * kPackedTileRows) + (2 * (lane_index() % kQueryLanes)) + (8 * (i / 2)) + (i % 2);
}

// Bit i says whether score i is under the bar. The sign of a difference is cheaper to collect than the result
// of a comparison, and two halves do not wait for each other.
template <class Sums>
__device__ uint32_t mask_under(float bar, Sums& sums, int q) {
  constexpr int kHalf = kLaneScores / 2;
  uint32_t halves[2] = {};
#pragma unroll
  for (int i = kHalf - 1; i >= 0; --i) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      halves[h] = __funnelshift_l(__float_as_uint(score_of(sums, q, (h * kHalf) + i) - bar), halves[h], 1);
    }
  }
  return (halves[1] << kHalf) + halves[0];
}

// Makes the points of other batches lose.
template <class Sums>
__device__ void hide_strangers(Sums& sums, int q, int tile, PointRange batch) {
  const int first = point_of(tile, 0) - batch.begin;
  const unsigned size = batch.end - batch.begin;
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) {
    const unsigned place = first + (point_of(0, i) - point_of(0, 0));
    if (place >= size) score_of(sums, q, i) = kHighestBar;
  }
}

// Scores that are not negative are ordered as their bits are, and integers can be compared three at a time.
// Among negative ones this picks any.
template <class Sums>
__device__ float least_score_of(Sums& sums, int q) {
  const auto bits = [&](int i) { return static_cast<int>(ptx::bits_of_accumulator(score_of(sums, q, i))); };
  int least = min(bits(0), bits(1));
#pragma unroll
  for (int i = 2; i < kLaneScores; i += 2) least = __vimin3_s32(least, bits(i), bits(i + 1));
  return __int_as_float(least);
}

}  // namespace backreel::detail::gpu::search
