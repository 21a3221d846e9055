#pragma once

#include <cstdint>

#include "core/kernels/visit_dtype.h"
#include "ops/common/reduce_params.h"

namespace backreel::detail {

constexpr size_t kMatrixAlignment = 16;

// The output for the sums, over all rows, of the terms given to `add_to_columns`. They are rounded once.
struct ColumnSums {
  DType dtype = f32;
  void* out = nullptr;  // [weight_rows, sets, width], or null if they are not wanted.
};

template <class Functor>
concept SumsColumns = requires(Functor functor) { functor.column_sums; };

// A functor with many operands says so by its number of sets of column sums, which may be 0. A GPU thread
// then holds only one pack of each.
template <class Functor>
concept HasManyOperands = requires { Functor::kSumSets; };

template <class Functor>
constexpr int kSumSetsOf = 1;
template <HasManyOperands Functor>
constexpr int kSumSetsOf<Functor> = Functor::kSumSets;

// A weight is a vector, like a gain, that may be f32 beside 16-bit rows. The functor has on_row<T, Weight>.
template <class Functor>
concept HasWeight = requires(Functor functor) { functor.weight_dtype; };

// Its weights and column sums are [weight_rows, width], and row r goes with their row r % weight_rows. That
// divides the number of rows.
template <class Functor>
concept HasWeightRows = requires(Functor functor) { functor.weight_rows; };

template <class Functor>
BACKREEL_HOST_DEVICE int64_t weight_rows_of(const Functor& functor) {
  if constexpr (HasWeightRows<Functor>) {
    return functor.weight_rows;
  } else {
    return 1;
  }
}

template <class T, class Weight, class Group>
BACKREEL_HOST_DEVICE auto load_weight(const Group& group, const void* weights, int64_t row = 0) {
  if constexpr (std::is_same_v<T, Weight>) {
    return group.load(weights, row);
  } else {
    return group.load_f32(weights, row);
  }
}

// For ops on whole rows of dense matrices, aligned to kMatrixAlignment. The functor has a float `dtype`,
// on_row<T>(group, row) for the element type T, and optionally `column_sums`.
//
// `group` is the thread group that shares a row: one thread on the CPU, up to a block on the GPU. It passes
// `f` a coordinate in the row, which converts to the column index.
//   load(matrix, row)           a row whose [coord] is widened. If it fits, it is read once, into registers;
//   load_or_zeros(matrix, row)  the same, and the matrix may be null;
//   load_f32(matrix, row)       the same, for f32 weights beside 16-bit rows;
//   store(matrix, row, f)       rounds f(coord) into a row;
//   sum(f) and max(f)           reduce f(coord) over the whole row, for every thread. Sums end in f64;
//   add_to_columns(f, set = 0)  adds f(coord) to a set of column sums;
//   is_leader()                 true in one thread.
template <class Functor>
struct RowParams {
  Functor functor;
  int64_t rows, width;

  template <class T, class Weight = T>
  struct Function {
    using Element = T;
    static constexpr int kSumSets = kSumSetsOf<Functor>;
    Functor functor;

    BACKREEL_HOST_DEVICE int64_t weight_rows() const { return weight_rows_of(functor); }

    template <class Group>
    BACKREEL_HOST_DEVICE void operator()(Group& group, int64_t row) const {
      if constexpr (HasWeight<Functor>) {
        functor.template on_row<T, Weight>(group, row);
      } else {
        functor.template on_row<T>(group, row);
      }
    }
  };

  // Calls `body` with the function for the functor's dtype.
  void visit(const auto& body) const {
    if constexpr (HasWeight<Functor>) {
      if (functor.weight_dtype != functor.dtype) {
        return visit_among<BFloat16, Half>(functor.dtype,
                                           [&]<class T>() { body(Function<T, float>{functor}); });
      }
    }
    visit_float(functor.dtype, [&]<class T>() { body(Function<T>{functor}); });
  }

  ColumnSums column_sums() const {
    if constexpr (SumsColumns<Functor>) return functor.column_sums;
    return {};
  }

  int64_t columns() const { return weight_rows_of(functor) * kSumSetsOf<Functor> * width; }

  // Reduces partial_sums [parts, columns()] to the column sums.
  void reduce_partials(auto backend, DType dtype, const void* partial_sums, int64_t parts) const {
    const Sum sum{
        .dtype = dtype, .in = partial_sums, .out_dtype = column_sums().dtype, .out = column_sums().out};
    ReduceParams<Sum>{sum, 1, parts, columns()}.run(backend);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
