#pragma once

#include "ops/gemm/cpu/microkernel.h"
#include "ops/gemm/cpu/packing.h"

// Skinny GEMMs, of a few rows, which read b in place. They accumulate in the same order as the microkernel.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class T, bool ColumnMajor>
[[gnu::noinline]] void skinny_by_squares(const Wide<T>* a, int64_t rows, Submatrix<T> b,
                                         Panels<Wide<T>> accumulator, Prefetcher& ahead) {
  using W = Wide<T>;
  constexpr int64_t kSide = kLanes<W>;
  constexpr int64_t kSquareLines = divide_up(kSide * kSide * sizeof(T), Prefetcher::kLineBytes);
  Prefetcher local = ahead;  // A copy aliases no store, so it stays in registers.
  for (int64_t done = 0; done < b.rows; done += kSide) {
    for (int64_t column = 0; column < b.columns; column += kSide) {
      local.fetch(kSquareLines);
      Square<W> square;
      b.template load_square<ColumnMajor>(done, column, square);
      W* to = accumulator.at(0, column);
      const W* factors = a + done;
      for (int64_t row = 0; row < rows; ++row, to += accumulator.row_stride, factors += kPackedStride) {
        Vector<W> sum = done == 0 ? Vector<W>{} : load(to);
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) sum = multiply_add(broadcast(factors[i]), square[i], sum);
        store(to, sum);
      }
    }
  }
  ahead = local;
}

template <class T>
[[gnu::noinline]] void skinny_by_elements(const Wide<T>* a, int64_t rows, Submatrix<T> b,
                                          Panels<Wide<T>> accumulator) {
  using W = Wide<T>;
  const int64_t row_step = b.column_major ? 1 : b.stride;
  const int64_t column_step = b.column_major ? b.stride : 1;
  for (int64_t row = 0; row < rows; ++row, a += kPackedStride) {
    store(accumulator.at(row, (b.columns - 1) / kLanes<W> * kLanes<W>), Vector<W>{});
    for (int64_t column = 0; column < b.columns; ++column) {
      const T* factors = b.first + (column * column_step);
      Vector<W> sum{};  // So that it is rounded as the other loops' sums are.
      for (int64_t i = 0; i < b.rows; ++i) {
        sum = multiply_add(broadcast(a[i]), broadcast(widen(factors[i * row_step])), sum);
      }
      *accumulator.at(row, column) = sum[0];
    }
  }
}

// accumulator = a times b, for one block of K. `a` is packed, and filled up with 0 to whole vectors.
template <class T>
void skinny_kernel(const Wide<T>* a, int64_t rows, Submatrix<T> b, Panels<Wide<T>> accumulator,
                   Prefetcher& ahead) {
  // Squares of such a b would be mostly padding.
  const int64_t shorter_side = b.column_major ? std::min(b.rows, b.columns) : b.columns;
  if (rows * shorter_side <= 4) return skinny_by_elements(a, rows, b, accumulator);
  (b.column_major ? skinny_by_squares<T, true> : skinny_by_squares<T, false>)(a, rows, b, accumulator, ahead);
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
