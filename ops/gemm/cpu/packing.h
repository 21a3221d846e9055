#pragma once

#include "core/cpu/prefetcher.h"
#include "core/cpu/simd/vectors.h"
#include "ops/common/range.h"
#include "ops/gemm/matrix.h"

// Packing: copies of operands in the order and the type that the microkernel reads.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// A rectangle of an operand, in place.
template <class T>
struct Submatrix {
  const T* first = nullptr;
  int64_t stride = 0;
  bool column_major = false;
  int64_t rows = 0, columns = 0;

  static Submatrix of(const Matrices& matrices, int64_t offset, Range rows, Range columns) {
    if (rows.size() == 0 || columns.size() == 0) return {};
    return {static_cast<const T*>(matrices.data) + offset + matrices.offset(rows.begin, columns.begin),
            matrices.leading_stride, matrices.column_major, rows.size(), columns.size()};
  }

  bool operator==(const Submatrix&) const = default;

  Prefetcher prefetcher() const {
    return column_major ? Prefetcher(first, rows, columns, stride) : Prefetcher(first, columns, rows, stride);
  }

  // The rows of the square with this corner, widened. It is 0 outside the submatrix. A test of the order at
  // run time would keep the square out of registers.
  template <bool ColumnMajor>
  [[gnu::always_inline]] void load_square(int64_t row, int64_t column, Square<Wide<T>>& square) const {
    const T* corner = ColumnMajor ? first + (column * stride) + row : first + (row * stride) + column;
    int64_t step = stride;
    Edge edge;
    if (row + kSide > rows || column + kSide > columns) [[unlikely]] {
      copy_edge(corner, stride, ColumnMajor ? columns - column : rows - row,
                ColumnMajor ? rows - row : columns - column, edge);
      corner = edge.data();
      step = kSide;
    }
#pragma GCC unroll 16
    for (int line = 0; line < kSide; ++line) square[line] = load_wide(corner + (line * step));
    if constexpr (ColumnMajor) transpose<Wide<T>>(square);
  }

 private:
  static constexpr int64_t kSide = kLanes<Wide<T>>;
  using Edge = std::array<T, kSide * kSide>;

  [[gnu::noinline]] static void copy_edge(const T* corner, int64_t stride, int64_t lines, int64_t length,
                                          Edge& edge) {
    edge = {};
    for (int64_t line = 0; line < std::min(lines, kSide); ++line) {
      store(&edge[line * kSide], narrowed<T>(load_wide(corner + (line * stride), length)));
    }
  }
};

// Where a matrix in scratch keeps its elements. Its columns come in panels of two vectors.
template <class W>
struct Panels {
  static constexpr int64_t kWidth = 2 * kLanes<W>;

  W* first;
  int64_t row_stride, panel_stride;

  W* at(int64_t row, int64_t column) const {
    const auto position = static_cast<uint64_t>(column);
    return first + (row * row_stride) + (position / kWidth * panel_stride) + (position % kWidth);
  }
};

// Rows and columns are filled up with 0 to whole vectors, and the target must have room for that.
template <class T>
[[gnu::noinline]] void pack(Submatrix<T> source, Panels<Wide<T>> target) {
  constexpr int64_t kSide = kLanes<Wide<T>>;
  if (!source.column_major) {
    for (int64_t row = 0; row < source.rows; ++row) {
      const T* from = source.first + (row * source.stride);
      Wide<T>* to = target.at(row, 0);
      int64_t left = source.columns;
      for (; left >= 2 * kSide; left -= 2 * kSide, from += 2 * kSide, to += target.panel_stride) {
        store(to, load_wide(from));
        store(to + kSide, load_wide(from + kSide));
      }
      if (left > 0) store(to, load_wide(from, left));
      if (left > kSide) store(to + kSide, load_wide(from + kSide, left - kSide));
    }
    return;
  }
  for (int64_t column = 0; column < source.columns; column += kSide) {
    for (int64_t row = 0; row < source.rows; row += kSide) {
      Square<Wide<T>> square;
      source.template load_square<true>(row, column, square);
      Wide<T>* to = target.at(row, column);
#pragma GCC unroll 16
      for (int line = 0; line < kSide; ++line) store(to + (line * target.row_stride), square[line]);
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
