#pragma once

#include "core/cpu/simd/vectors.h"
#include "ops/gemm/cpu/plan.h"

// The GEMM's microkernel: a tile of accumulators that stays in registers.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Packed rows of a are a little more than kBlockK apart, which spreads them over the sets of the cache.
constexpr int64_t kPackedPadding = 16;
constexpr int64_t kPackedStride = kBlockK + kPackedPadding;

// Two vectors a row leave registers for two of b and one of a.
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
// A pass of the inner loop has 48 FMAs.
constexpr int kUnrolledTerms = 24 / kTileRows;

// Where a phase's terms start, once `k` terms have been filled up to whole vectors and sorted by phase.
template <class W, int Phases>
int64_t first_of_phase(int phase, int64_t k) {
  return phase * divide_up(k, kLanes<W>) * (kLanes<W> / Phases);
}

// accumulator [Rows, Vectors] = (or +=) a [Rows, k] times b [k, Vectors]. Rows of b and of the accumulator
// are two vectors apart. The rows of b are sorted by phase.
template <class W, int Phases, int Rows, int Vectors>
[[gnu::noinline]] void microkernel(const W* a, const W* b, int64_t k, W* accumulator, bool accumulates) {
  constexpr int64_t kStep = kLanes<W>;
#pragma GCC unroll 1
  for (int phase = 0; phase < Phases; ++phase, accumulates = true) {
    const W* terms = b + (first_of_phase<W, Phases>(phase, k) * 2 * kStep);
    std::array<std::array<Vector<W>, Vectors>, Rows> tile{};
#pragma GCC unroll kUnrolledTerms
    for (int64_t term = phase; term < k; term += Phases, terms += 2 * kStep) {
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Vector<W> factor = broadcast(a[(row * kPackedStride) + term]);
#pragma GCC unroll 2
        for (int i = 0; i < Vectors; ++i) {
          tile[row][i] = multiply_add(factor, load(terms + (i * kStep)), tile[row][i]);
        }
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 2
      for (int i = 0; i < Vectors; ++i) {
        W* to = accumulator + (((2 * row) + i) * kStep);
        store(to, (accumulates ? load(to) : Vector<W>{}) + tile[row][i]);
      }
    }
  }
}

template <class W, int Phases, int Rows>
auto microkernel_of_width(int64_t columns) {
  return columns <= kLanes<W> ? microkernel<W, Phases, Rows, 1> : microkernel<W, Phases, Rows, 2>;
}

// The microkernel for a tile that is cut off at this many rows and columns. It may work out rows up to the
// next third of a tile, which the caller ignores.
template <class W, int Phases>
auto microkernel_for(int64_t rows, int64_t columns) {
  constexpr int64_t kThird = kTileRows / 3;
  if (rows > 2 * kThird) return microkernel_of_width<W, Phases, kTileRows>(columns);
  if (rows > kThird) return microkernel_of_width<W, Phases, 2 * kThird>(columns);
  return microkernel_of_width<W, Phases, kThird>(columns);
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
