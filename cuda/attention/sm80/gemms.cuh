#pragma once

#include "cuda/attention/tile.cuh"

// A warp's GEMMs on mma.sync, from tiles in shared memory.
namespace backreel::detail::gpu::attention_sm80 {

using namespace attention_parts;

// c += a b, over a depth of `K`. `a(row, k)` and `b(k, column)` give the operands' fragments. Each of b's is
// asked for two turns before its use, which hides the latency of ldmatrix.
template <class T, int K, int Rows, int Columns>
__device__ void multiply_add(Accumulator<Rows, Columns>& c, const auto& a, const auto& b) {
  constexpr int kAcross = Columns / kStep;
  constexpr int kTurns = K / kStep * kAcross;
  constexpr int kAhead = 2;
  ptx::Fragment left[K / kStep][Rows / kStep];
  ptx::Fragment right[kTurns];
#pragma unroll
  for (int turn = -kAhead; turn < kTurns; ++turn) {
    if (const int next = turn + kAhead; next < kTurns) {
#pragma unroll
      for (int m = 0; m < Rows / kStep; ++m) {
        if (next % kAcross == 0) left[next / kAcross][m] = a(m * kStep, next / kAcross * kStep);
      }
      right[next] = b(next / kAcross * kStep, next % kAcross * kStep);
    }
    if (turn < 0) continue;
    const auto& [registers] = right[turn];
#pragma unroll
    for (int m = 0; m < Rows / kStep; ++m) {
      const int j = turn % kAcross * 2;
      ptx::mma_sync<T>(c.pair(2 * m, j), left[turn / kAcross][m], registers[0], registers[1]);
      ptx::mma_sync<T>(c.pair(2 * m, j + 1), left[turn / kAcross][m], registers[2], registers[3]);
    }
  }
}

// c = a b^T, for as many of their first rows as c has.
template <class T, int Width, int Rows, int Columns>
__device__ void multiply_transposed(Accumulator<Rows, Columns>& c, SharedTile<T, Width> a,
                                    SharedTile<T, Width> b) {
  c = {};
  multiply_add<T, Width>(
      c, [&](int row, int k) { return a.template fragment<false, true>(row, k); },
      [&](int k, int column) { return b.template fragment<false, false>(column, k); });
}

// c += a b, for `K` rows of b and its columns from `first_column` on.
template <int K, class T, int Width, int Rows, int Columns>
__device__ void add_product(Accumulator<Rows, Columns>& c, const auto& a, SharedTile<T, Width> b,
                            int first_column = 0) {
  multiply_add<T, K>(
      c, a, [&](int k, int column) { return b.template fragment<true, true>(k, first_column + column); });
}

}  // namespace backreel::detail::gpu::attention_sm80
