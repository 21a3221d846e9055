#pragma once

#include "packing.h"
#include "tile.h"

// Products of a few rows, which read b where it lies. They sum in the same order as tiles do.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// sums = a times b, for one stretch. `a` is packed, and filled up with 0 to whole vectors.
template <class T, bool ColumnMajor>
[[gnu::noinline]] void multiply_thin(const Wide<T>* a, int64_t rows, Patch<T> b, Panels<Wide<T>> sums,
                                     Lookahead& ahead) {
  using W = Wide<T>;
  constexpr int kSide = kLanes<W>;
  constexpr int64_t kSquareLines = divide_up(kSide * kSide * sizeof(T), Lookahead::kLineBytes);
  Lookahead local = ahead;  // No store can change a copy.
  for (int64_t done = 0; done < b.rows; done += kSide) {
    for (int64_t column = 0; column < b.columns; column += kSide) {
      local.fetch(kSquareLines);
      Square<W> square;
      b.template load_square<ColumnMajor>(done, column, square);
      W* to = sums.at(0, column);
      const W* factors = a + done;
      for (int64_t row = 0; row < rows; ++row, to += sums.row_stride, factors += kPackedStride) {
        Vector<W> sum = done == 0 ? Vector<W>{} : load(to);
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) sum = multiply_add(broadcast(factors[i]), square[i], sum);
        store(to, sum);
      }
    }
  }
  ahead = local;
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
