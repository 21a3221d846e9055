#pragma once

#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/rwkv/rwkv7_params.h"

namespace backreel::detail::gpu {

// A thread's 8 rows and 4 columns of a state in f32, which zeros pad to Width x Width. A warp has every row
// of its columns, so the recurrence needs shuffles but no barrier.
template <int Width>
struct StateTile {
  static constexpr int kRows = 8, kColumns = 4;
  static constexpr int kColumnLanes = kWarpThreads * kRows / Width;
  static constexpr int kThreads = Width * Width / (kRows * kColumns);
  using Keys = Pack<float, kRows>;       // Its part of a vector along K.
  using Values = Pack<float, kColumns>;  // And along V.

  // For a thread below kThreads.
  static __device__ int first_row(int thread) { return thread % kWarpThreads / kColumnLanes * kRows; }
  static __device__ int first_column(int thread) {
    return ((thread / kWarpThreads * kColumnLanes) + (thread % kColumnLanes)) * kColumns;
  }

  Values rows[kRows];

  // Calls visit(row, its offset in a state), except for padding.
  template <class Visit>
  __device__ void for_each_row(const Rwkv7Params& params, int thread, const Visit& visit) {
    const int width = static_cast<int>(params.width), value_width = static_cast<int>(params.value_width);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row(thread) + i, column = first_column(thread);
      if (row < width && column < value_width) visit(rows[i], (row * value_width) + column);
    }
  }

  // Null stands for zeros.
  static __device__ StateTile load(const Rwkv7Params& params, int thread, const float* state) {
    StateTile tile{};
    if (state == nullptr) return tile;
    tile.for_each_row(params, thread,
                      [&](Values& row, int at) { row = *reinterpret_cast<const Values*>(state + at); });
    return tile;
  }

  __device__ void store(const Rwkv7Params& params, int thread, float* state) {
    for_each_row(params, thread, [&](Values& row, int at) { *reinterpret_cast<Values*>(state + at) = row; });
  }

  // S = diag(x) S
  __device__ void scale_rows(const Keys& x) {
    for_each_element([&](int i, int j) { rows[i][j] *= x[i]; });
  }

  // S += x y
  __device__ void add_outer(const Keys& x, const Values& y) {
    for_each_element([&](int i, int j) { rows[i][j] = fmaf(x[i], y[j], rows[i][j]); });
  }

  // x^T S
  __device__ Values column_sums(const Keys& x) const {
    Values sums{};
    for_each_element([&](int i, int j) { sums[j] = fmaf(x[i], rows[i][j], sums[j]); });
    return sum_lanes<kWarpThreads, kColumnLanes>(sums);
  }

  // S y, over the warp's columns.
  __device__ Keys row_sums(const Values& y) const {
    Keys sums{};
    for_each_element([&](int i, int j) { sums[i] = fmaf(rows[i][j], y[j], sums[i]); });
    return sum_lanes<kColumnLanes, 1>(sums);
  }

  // rowsum(S * other), over the warp's columns.
  __device__ Keys row_sums(const StateTile& other) const {
    Keys sums{};
    for_each_element([&](int i, int j) { sums[i] = fmaf(rows[i][j], other.rows[i][j], sums[i]); });
    return sum_lanes<kColumnLanes, 1>(sums);
  }

 private:
  template <class Visit>
  static __device__ void for_each_element(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kRows * kColumns; ++n) visit(n / kColumns, n % kColumns);
  }

  template <int Lanes, int Step, int Count>
  static __device__ Pack<float, Count> sum_lanes(Pack<float, Count> x) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      x[i] = warp_reduce<Lanes, Step>(x[i], [](float p, float q) { return p + q; });
    return x;
  }
};

}  // namespace backreel::detail::gpu
