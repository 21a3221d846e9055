#pragma once

#include <cstdint>

#include "core/kernels/visit_dtype.h"
#include "ops/common/reduce_params.h"

namespace backreel::detail {

constexpr size_t kMatrixAlignment = 16;

// Where the sums over all rows of what `add_to_columns` was given go. They are rounded once.
struct ColumnSums {
  DType dtype = f32;
  void* out = nullptr;  // [width], or null if they are not wanted.
};

template <class Family>
concept SumsColumns = requires(Family family) { family.column_sums; };

// Such a family has a vector, like a gain, that may be f32 beside 16-bit rows. It has on_row<T, Parameter>.
template <class Family>
concept HasParameter = requires(Family family) { family.parameter_dtype; };

// An f32 vector beside 16-bit rows would not fit a team's registers, and stays in the cache anyway.
struct WideVector {
  const void* elements;

  template <class Place>
  BACKREEL_HOST_DEVICE float operator[](Place place) const {
    return static_cast<const float*>(__builtin_assume_aligned(elements, kMatrixAlignment))[int64_t{place}];
  }
};

template <class T, class Parameter, class Team>
BACKREEL_HOST_DEVICE auto load_parameter(const Team& team, const void* vector) {
  if constexpr (std::is_same_v<T, Parameter>) {
    return team.load(vector, 0);
  } else {
    return WideVector{vector};
  }
}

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
struct RowParams {
  Family family;
  int64_t rows, width;

  template <class T, class Parameter = T>
  struct Function {
    using Element = T;
    Family family;

    template <class Team>
    BACKREEL_HOST_DEVICE void operator()(Team& team, int64_t row) const {
      if constexpr (HasParameter<Family>) {
        family.template on_row<T, Parameter>(team, row);
      } else {
        family.template on_row<T>(team, row);
      }
    }
  };

  // Calls `body` with the function for the family's dtype.
  void visit(const auto& body) const {
    if constexpr (HasParameter<Family>) {
      if (family.parameter_dtype != family.dtype) {
        return visit_among<BFloat16, Half>(family.dtype,
                                           [&]<class T>() { body(Function<T, float>{family}); });
      }
    }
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
    ReduceParams<Sum>{sum, 1, parts, width}.run(backend);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
