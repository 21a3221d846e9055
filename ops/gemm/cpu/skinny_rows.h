#pragma once

#include "core/cpu/scratch.h"
#include "ops/gemm/cpu/microkernel.h"
#include "ops/gemm/cpu/packing.h"

// Skinny GEMMs, of a few rows, which read a row-major b in place.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// sums += a [rows, count] times b [count, columns], up to a square of b. The terms are of one phase, so
// `stride` skips the others.
template <class T>
[[gnu::always_inline]] inline void add_rows(const Wide<T>* a, int64_t rows, const T* b, int64_t stride,
                                            int64_t count, int64_t columns, Wide<T>* sums, int64_t width) {
  Square<Wide<T>> square;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<Wide<T>>; ++i) {
    square[i] = i < count ? load_wide(b + (i * stride), columns) : Vector<Wide<T>>{};
  }
  for (int64_t row = 0; row < rows; ++row, a += kPackedStride, sums += width) {
    Vector<Wide<T>> sum = load(sums);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<Wide<T>>; ++i) {
      if (i < count) sum = multiply_add(broadcast(a[i * kPhases<T>]), square[i], sum);
    }
    store(sums, sum);
  }
}

// totals += a times b. Rows of `totals` are dense, and whole vectors.
template <class T>
[[gnu::noinline]] void skinny_by_rows(Submatrix<T> a, Submatrix<T> b, Panels<Wide<T>> totals) {
  using W = Wide<T>;
  constexpr int64_t kSide = kLanes<W>;
  constexpr int64_t kSquareLines = divide_up(kSide * kSide * sizeof(T), Prefetcher::kLineBytes);
  constexpr int64_t kRowsAtOnce = kPhases<T> * kSide;
  const int64_t width = totals.row_stride;
  const int64_t size = a.rows * width;
  const int64_t stride = kPhases<T> * b.stride;
  Scratch scratch;
  W* const packed = scratch.take<W>(round_up(a.rows, kSide) * kPackedStride);
  W* const sums = scratch.take<W>(kPhases<T> * size);
  const int64_t lead = std::min(b.rows - 1, kRowsAtOnce + kSide);
  Prefetcher ahead(b.at(lead, 0), b.columns, b.rows - lead, b.stride);

  for (int64_t done = 0; done < b.rows; done += kBlockK) {
    const int64_t k = std::min(kBlockK, b.rows - done);
    pack(a.columns_from(done, k), {packed, kPackedStride, Panels<W>::kWidth});
    std::fill_n(sums, kPhases<T> * size, W{0});
    for (int64_t first = 0; first < k; first += kRowsAtOnce) {
      for (int64_t i = first; i < std::min(k, first + kPhases<T>); ++i) {
        const T* from = b.at(done + i, 0);
        W* to = sums + ((i - first) * size);
        const int64_t count = divide_up(k - i, kPhases<T>);
        int64_t column = 0;
        for (; count >= kSide && column + kSide <= b.columns; column += kSide) {
          ahead.fetch(kSquareLines);
          add_rows(packed + i, a.rows, from + column, stride, kSide, kSide, to + column, width);
        }
        for (; column < b.columns; column += kSide) {
          add_rows(packed + i, a.rows, from + column, stride, count, b.columns - column, to + column, width);
        }
      }
    }
    for (int64_t i = 0; i < size; i += kSide) {
      Vector<W> total = load(totals.first + i);
      for (int phase = 0; phase < kPhases<T>; ++phase) total += load(sums + (phase * size) + i);
      store(totals.first + i, total);
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
