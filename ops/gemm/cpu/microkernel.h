#pragma once

#include "core/cpu/simd/vectors.h"

// The GEMM's microkernel: a tile of accumulators that stays in registers.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Each result is accumulated in order over blocks of K this long, and then the blocks are added in order.
constexpr int64_t kBlockK = 256;
// Packed rows of a are a little more than kBlockK apart, which spreads them over the sets of the cache.
constexpr int64_t kPackedStride = kBlockK + 16;

// Two vectors a row leave registers for two of b and one of a.
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;

// accumulator [Rows, Vectors] = (or +=) a [Rows, k] times b [k, Vectors]. Rows of b and of the accumulator
// are two vectors apart.
template <class W, int Rows, int Vectors>
[[gnu::noinline]] void microkernel(const W* a, const W* b, int64_t k, W* accumulator, bool accumulates) {
  constexpr int64_t kStep = kLanes<W>;
  std::array<std::array<Vector<W>, Vectors>, Rows> tile{};
#pragma GCC unroll 2
  for (const W* end = a + k; a != end; ++a, b += 2 * kStep) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Vector<W> factor = broadcast(a[row * kPackedStride]);
#pragma GCC unroll 2
      for (int i = 0; i < Vectors; ++i) {
        tile[row][i] = multiply_add(factor, load(b + (i * kStep)), tile[row][i]);
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 2
    for (int i = 0; i < Vectors; ++i) {
      W* to = accumulator + (((2 * row) + i) * kStep);
      store(to, accumulates ? load(to) + tile[row][i] : tile[row][i]);
    }
  }
}

// The microkernel for a tile that is cut off at this many rows and columns. It may work out rows up to the
// next third of a tile, which the caller ignores.
template <class W>
auto microkernel_for(int64_t rows, int64_t columns) {
  constexpr int64_t kThird = kTileRows / 3;
  const bool is_narrow = columns <= kLanes<W>;
  if (rows > 2 * kThird) return is_narrow ? microkernel<W, kTileRows, 1> : microkernel<W, kTileRows, 2>;
  if (rows > kThird) return is_narrow ? microkernel<W, 2 * kThird, 1> : microkernel<W, 2 * kThird, 2>;
  return is_narrow ? microkernel<W, kThird, 1> : microkernel<W, kThird, 2>;
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
