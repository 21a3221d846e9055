#pragma once

#include "core/cpu/prefetcher.h"
#include "ops/attention/cpu/rows.h"

// Products of small matrices. The left one is read by broadcasts, so it may lie either way round.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Unlike the GEMM's tile, this one has a height that divides the usual widths of a head.
constexpr int kTileHeight = kRegisters / 4;
constexpr int kTileVectors = 3;

template <class W>
struct Strided {
  const W* first;
  int64_t row_stride, column_stride;
};

// clang-format off
template <class W> Strided<W> as_is(Rows<W> x) { return {x.first, x.stride, 1}; }
template <class W> Strided<W> transposed(Rows<W> x) { return {x.first, 1, x.stride}; }
// clang-format on

// Not through prefetch_line(), which GCC 12 drops from these loops as a call with no effect.
template <int Bytes>
[[gnu::always_inline]] inline void prefetch_next(const char*& address) {
  for (int i = 0; i < Bytes; i += Prefetcher::kLineBytes) __builtin_prefetch(address + i, 0, 2);
  address += Bytes;
}

// c [Height, Vectors] = a [Height, k] times b [k, Vectors], plus c times `kept` [Vectors] unless that is
// null. Given an address, it prefetches as many bytes from there as it reads of b.
template <int Height, int Vectors, class W, class T, class... Address>
[[gnu::always_inline]] inline void multiply_tile(Strided<W> a, Rows<T> b, int64_t k, Rows<W> c, const W* kept,
                                                 Address&... ahead) {
  std::array<std::array<Vector<W>, Vectors>, Height> tile{};
#pragma GCC unroll 2
  for (; k > 0; --k, a.first += a.column_stride, b.first += b.stride) {
    (prefetch_next<Vectors * kLanes<W> * sizeof(T)>(ahead), ...);
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
      const Vector<W> factor = broadcast(a.first[row * a.row_stride]);
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) {
        tile[row][i] = multiply_add(factor, load_wide(b.first + (i * kLanes<W>)), tile[row][i]);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) {
      W* to = c[row] + (i * kLanes<W>);
      store(to, kept ? multiply_add(load(to), load(kept + (i * kLanes<W>)), tile[row][i]) : tile[row][i]);
    }
  }
}

// The same for m rows, which are rounded up to whole tiles.
template <int Vectors = kTileVectors, class W>
[[gnu::noinline]] void multiply_panel(Strided<W> a, Rows<W> b, int64_t m, int64_t k, Rows<W> c, const W* kept,
                                      Prefetcher& ahead) {
  for (; m > 0; m -= kTileHeight, a.first += kTileHeight * a.row_stride, c = c.from(kTileHeight)) {
    ahead.fetch(4);
    multiply_tile<kTileHeight, Vectors>(a, b, k, c, kept);
  }
}

// For `kept`.
template <class W>
constexpr const W* kNothing = nullptr;
template <class W>
constexpr auto kOnes = [] {
  std::array<W, kTileVectors * kLanes<W>> ones{};
  ones.fill(1);
  return ones;
}();

// c [m, n] = a [m, k] times b [k, n], rounded up to whole tiles and vectors.
template <class W>
void multiply(Strided<W> a, Rows<W> b, int64_t m, int64_t n, int64_t k, Rows<W> c, Prefetcher ahead) {
  constexpr int64_t kDepth = 96;  // A panel of b then stays in L1.
  for (int64_t done = 0; done < k; done += kDepth, a.first += kDepth * a.column_stride) {
    for (int64_t column = 0; column < n;) {
      const int64_t left = divide_up(n - column, kLanes<W>);
      const int64_t vectors = left == 4 ? 2 : std::min<int64_t>(left, 3);  // A tile of one vector is slow.
      static constexpr std::array kKernels{multiply_panel<1, W>, multiply_panel<2, W>, multiply_panel<3, W>};
      kKernels[vectors - 1](a, b.from(done, column), m, std::min(kDepth, k - done), c.from(0, column),
                            done > 0 ? kOnes<W>.data() : kNothing<W>, ahead);
      column += vectors * kLanes<W>;
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
