#pragma once

#include "cuda/nearest/shared_storage.cuh"

// A lane's scores for one tile of points, in the layout of the tensor cores' accumulator.
namespace backreel::detail::gpu::nearest {

// Four adjacent lanes share each query, and each lane holds scores of two queries.
constexpr int kQueryLanes = 4;
constexpr int kLaneQueries = 2;
constexpr int kLaneScores = kPackedTileRows / kQueryLanes;

// The index of the lane's query q among the block's.
__device__ inline int query_in_block(int warp, int q) {
  return (warp * kWarpQueries) + (q * kWarpQueries / kLaneQueries) + (lane_index() / kQueryLanes);
}

// Score i of the lane's query q, and its point.
template <class Accumulator>
__device__ float& score_of(Accumulator& acc, int q, int i) {
  return acc[(4 * (i / 2)) + (2 * q) + (i % 2)];
}
__device__ inline int point_of(int tile, int i) {
  return (tile * kPackedTileRows) + (2 * (lane_index() % kQueryLanes)) + (8 * (i / 2)) + (i % 2);
}

// Bit i says whether score i is under the threshold. The sign of a difference is cheaper to collect than the
// result of a comparison, and the two halves are independent dependency chains.
template <class Accumulator>
__device__ uint32_t passing_mask(float threshold, Accumulator& acc, int q) {
  constexpr int kHalf = kLaneScores / 2;
  uint32_t halves[2] = {};
#pragma unroll
  for (int i = kHalf - 1; i >= 0; --i) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      halves[h] =
          __funnelshift_l(__float_as_uint(score_of(acc, q, (h * kHalf) + i) - threshold), halves[h], 1);
    }
  }
  return (halves[1] << kHalf) + halves[0];
}

// Gives the points of other batches a score that passes no threshold.
template <class Accumulator>
__device__ void mask_other_batches(Accumulator& acc, int q, int tile, PointRange batch) {
  const int first = point_of(tile, 0) - batch.begin;
  const unsigned size = batch.end - batch.begin;
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) {
    const unsigned index = first + (point_of(0, i) - point_of(0, 0));
    if (index >= size) score_of(acc, q, i) = kMaxThreshold;
  }
}

// The least of `Count` scores. Non-negative scores are ordered as their bits are, and integers can be
// compared three at a time. Among negative ones this picks any.
template <int Count = kLaneScores, class Accumulator>
__device__ float min_score_of(Accumulator& acc, int q, int first = 0) {
  const auto bits = [&](int i) {
    return static_cast<int>(ptx::bits_of_accumulator(score_of(acc, q, first + i)));
  };
  int lowest = min(bits(0), bits(1));
#pragma unroll
  for (int i = 2; i < Count; i += 2) lowest = __vimin3_s32(lowest, bits(i), bits(i + 1));
  return __int_as_float(lowest);
}

// What an epilogue is told. It takes a consumer warp's scores for each tile in turn, and then finishes.
struct ConsumerWarp {
  const FilterParams& filter;
  SharedStorage& shared;
  int first_query;  // Of the block.
  int warp;

  __device__ int query(int q) const { return first_query + query_in_block(warp, q); }
  __device__ BlockQuery& block_query(int q) const { return shared.queries[query_in_block(warp, q)]; }
};

}  // namespace backreel::detail::gpu::nearest
