#pragma once

#include <algorithm>
#include <vector>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/common/cpu/lanes.h"
#include "ops/common/range.h"
#include "ops/common/row_params.h"

// The CPU kernel of RowParams. A task takes a chunk of whole rows. Each op instantiates it in its own folder.
namespace backreel::detail {
namespace cpu::rows {

template <class T>
struct Row {
  const T* elements;

  Wide<T> operator[](int64_t i) const { return widen(elements[i]); }
};

template <class T>
struct RowOrZeros {
  const T* elements;

  Wide<T> operator[](int64_t i) const { return elements == nullptr ? 0 : widen(elements[i]); }
};

// The CPU's thread group.
template <class T>
struct SingleThread {
  int64_t width;
  double* column_sums;  // Null if they are not wanted.

  static bool is_leader() { return true; }

  Row<T> load(const void* matrix, int64_t row) const {
    return {static_cast<const T*>(matrix) + (row * width)};
  }
  RowOrZeros<T> load_or_zeros(const void* matrix, int64_t row) const {
    return {matrix == nullptr ? nullptr : load(matrix, row).elements};
  }
  Row<float> load_f32(const void* matrix, int64_t row) const {
    return {static_cast<const float*>(matrix) + (row * width)};
  }

  void store(void* matrix, int64_t row, const auto& value) const {
    T* out = static_cast<T*>(matrix) + (row * width);
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) out[i] = convert<T>(value(i));
  }

  void add_to_columns(const auto& term, int set = 0) const {
    if (column_sums == nullptr) return;
    double* sums = column_sums + (set * width);
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) sums[i] += term(i);
  }

  double sum(const auto& term) const { return cpu::sum_in_lanes<double>(width, term); }

  auto max(const auto& term) const {
    return cpu::fold_in_lanes(width, term(0), term, [](Wide<T> a, Wide<T> b) { return a < b ? b : a; });
  }
};

template <class Function>
void run_rows(const Function& function, Range rows, SingleThread<typename Function::Element> group) {
  using T = Function::Element;
  cpu::vectorised<cpu::kIsF32<T>>([function, rows, group] {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      SingleThread<T> own = group;
      if (own.column_sums != nullptr) {
        own.column_sums += row % function.weight_rows() * Function::kSumSets * own.width;
      }
      function(own, row);
    }
  });
}

}  // namespace cpu::rows

// Each chunk of rows has column sums of its own, so their order does not depend on the threads.
template <class Functor>
void RowParams<Functor>::run(Cpu cpu) const {
  constexpr int64_t kMaxPartialSums = 1 << 19;
  const int64_t max_parts = std::clamp<int64_t>(kMaxPartialSums / std::max<int64_t>(columns(), 1), 1, 64);
  const bool sums_columns = column_sums().out != nullptr;
  const int64_t grain =
      std::max(cpu::grain_for((2 * width) + 64), sums_columns ? divide_up(rows, max_parts) : 1);
  const int64_t parts = divide_up(rows, grain);
  std::vector<double> partial_sums(sums_columns ? parts * columns() : 0);
  cpu::parallel_for(rows, grain, [&](int64_t begin, int64_t end) {
    double* sums = sums_columns ? partial_sums.data() + (begin / grain * columns()) : nullptr;
    visit([&](const auto& function) { cpu::rows::run_rows(function, {begin, end}, {width, sums}); });
  });
  if (sums_columns) reduce_partials(cpu, f64, partial_sums.data(), parts);
}

}  // namespace backreel::detail
