#pragma once

#include <cstdint>

#include "reduce_kernel.h"
#include "visit_dtype.h"

namespace backreel::detail {

constexpr size_t kMatrixAlignment = 16;

// Where the sums over all rows of what `add_to_columns` was given go. They are rounded once.
struct ColumnSums {
  DType dtype = f32;
  void* out = nullptr;  // [width], or null if they are not wanted.
};

template <class Family>
concept SumsColumns = requires(Family family) { family.column_sums; };

// For ops that work on whole rows of dense matrices, which start on multiples of kMatrixAlignment. A family
// has a float `dtype`, on_row<T>(team, row) for the element type T, and perhaps `column_sums`.
//
// A team is the threads that share a row: one on the CPU, up to a block on the GPU. Its calls hand `f` a
// place in the row, which converts to the column.
//   load(matrix, row)           a row whose [place] is widened. If it fits, it is read once, into registers;
//   load_or_zeros(matrix, row)  the same, and the matrix may be null;
//   store(matrix, row, f)       rounds f(place) into a row;
//   sum(f) and max(f)           reduce f(place) over the whole row, for every thread. Sums end in f64;
//   add_to_columns(f)           adds f(place) to the column sums;
//   is_leader()                 true in one thread.
template <class Family>
struct RowKernel {
  Family family;
  int64_t rows, width;

  template <class T>
  struct Function {
    using Element = T;
    Family family;

    template <class Team>
    BACKREEL_HOST_DEVICE void operator()(Team& team, int64_t row) const {
      family.template on_row<T>(team, row);
    }
  };

  // Calls `body` with the function for the family's dtype.
  void visit(const auto& body) const {
    visit_float(family.dtype, [&]<class T>() { body(Function<T>{family}); });
  }

  ColumnSums column_sums() const {
    if constexpr (SumsColumns<Family>) return family.column_sums;
    return {};
  }

  // Finishes the column sums from those of `parts` sets of rows.
  void add_up(auto backend, DType dtype, const void* partial_sums, int64_t parts) const {
    const Sum sum{
        .dtype = dtype, .in = partial_sums, .out_dtype = column_sums().dtype, .out = column_sums().out};
    ReduceKernel<Sum>{sum, 1, parts, width}.run(backend);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
