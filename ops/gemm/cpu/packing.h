#pragma once

#include "core/cpu/prefetcher.h"
#include "core/cpu/simd/vectors.h"
#include "ops/common/range.h"
#include "ops/gemm/cpu/microkernel.h"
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

  const T* at(int64_t row, int64_t column) const {
    return first + (column_major ? (column * stride) + row : (row * stride) + column);
  }

  // Up to `count` columns, from `column` on.
  Submatrix columns_from(int64_t column, int64_t count) const {
    return {at(0, column), stride, column_major, rows, std::min(count, columns - column)};
  }

  bool operator==(const Submatrix&) const = default;

  Prefetcher prefetcher() const {
    return column_major ? Prefetcher(first, rows, columns, stride) : Prefetcher(first, columns, rows, stride);
  }

  // The rows of the square with this corner, widened, if it is column-major. It is 0 outside the submatrix.
  [[gnu::always_inline]] void load_square(int64_t row, int64_t column, Square<Wide<T>>& square) const {
    const T* corner = first + (column * stride) + row;
    int64_t step = stride;
    Edge edge;
    if (row + kSide > rows || column + kSide > columns) [[unlikely]] {
      copy_edge(corner, stride, columns - column, rows - row, edge);
      corner = edge.data();
      step = kSide;
    }
#pragma GCC unroll 16
    for (int line = 0; line < kSide; ++line) square[line] = load_wide(corner + (line * step));
    transpose<Wide<T>>(square);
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

// Rows and columns are filled up with 0 to whole vectors, and the target must have room for that. Rows
// are sorted into `Phases` phases.
template <int Phases = 1, class T>
[[gnu::noinline]] void pack(Submatrix<T> source, Panels<Wide<T>> target) {
  const int64_t phase_rows = first_of_phase<Wide<T>, Phases>(1, source.rows);
  constexpr int64_t kSide = kLanes<Wide<T>>;
  if (!source.column_major) {
    for (int64_t row = 0; row < source.rows; ++row) {
      const T* from = source.first + (row * source.stride);
      Wide<T>* to = target.at((row % Phases * phase_rows) + (row / Phases), 0);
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
      source.load_square(row, column, square);
      Wide<T>* to = target.at(row / Phases, column);
#pragma GCC unroll 16
      for (int line = 0; line < kSide; ++line) {
        store(to + (((line % Phases * phase_rows) + (line / Phases)) * target.row_stride), square[line]);
      }
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
