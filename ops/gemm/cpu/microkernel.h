#pragma once

#include "core/cpu/simd/vectors.h"

// The inner loop of a product: a tile of sums that stays in registers.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Each result is summed in order over stretches of this depth, and then the stretches are added in order.
constexpr int64_t kStretch = 256;
// Packed rows of a are a little more than a stretch apart, which spreads them over the sets of the cache.
constexpr int64_t kPackedStride = kStretch + 16;

// Two vectors a row leave registers for two of b and one of a.
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;

// sums [Rows, Vectors] = (or +=) a [Rows, depth] times b [depth, Vectors]. Rows of b and of the sums are two
// vectors apart.
template <class W, int Rows, int Vectors>
[[gnu::noinline]] void multiply_tile(const W* a, const W* b, int64_t depth, W* sums, bool adds) {
  constexpr int64_t kStep = kLanes<W>;
  std::array<std::array<Vector<W>, Vectors>, Rows> tile{};
#pragma GCC unroll 2
  for (const W* end = a + depth; a != end; ++a, b += 2 * kStep) {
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
      W* to = sums + (((2 * row) + i) * kStep);
      store(to, adds ? load(to) + tile[row][i] : tile[row][i]);
    }
  }
}

// The loop for a tile that is cut off at this many rows and columns. It may work out rows up to the next
// third of a tile, which the caller ignores.
template <class W>
auto tile_loop(int64_t rows, int64_t columns) {
  constexpr int64_t kThird = kTileRows / 3;
  const bool is_narrow = columns <= kLanes<W>;
  if (rows > 2 * kThird) return is_narrow ? multiply_tile<W, kTileRows, 1> : multiply_tile<W, kTileRows, 2>;
  if (rows > kThird) return is_narrow ? multiply_tile<W, 2 * kThird, 1> : multiply_tile<W, 2 * kThird, 2>;
  return is_narrow ? multiply_tile<W, kThird, 1> : multiply_tile<W, kThird, 2>;
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
