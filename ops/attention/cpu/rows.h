#pragma once

#include "core/cpu/simd/vectors.h"
#include "core/cpu/workspace.h"
#include "ops/attention/cpu/plan.h"

// Rows of the wide type in a thread's memory, and copies between them and the tensors.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

struct Place {
  int64_t batch, token, head;
};

inline Place place_of_key(const AttentionTask& task, int64_t group, int64_t key) {
  return {task.problem.batch, task.problem.start + key, group};
}

inline Place place_of_row(const AttentionTask& task, int64_t group, int64_t row) {
  return {task.problem.batch, task.problem.start + (row / task.heads_per_group),
          (group * task.heads_per_group) + (row % task.heads_per_group)};
}

inline const char* address_of(const Heads& x, Place place, int64_t element_bytes) {
  const int64_t offset =
      (place.batch * x.batch_stride) + (place.token * x.token_stride) + (place.head * x.head_stride);
  return static_cast<const char*>(x.data) + (offset * element_bytes);
}

template <class W>
SoftmaxStatistics<W>& statistics_at(const AttentionParams& params, Place place) {
  const int64_t row = params.row_of({place.batch, 0, 0, 0, {}}, place.token, place.head);
  return static_cast<SoftmaxStatistics<W>*>(params.statistics)[row];
}

// Fills the row up with 0 to its padded width.
template <class T>
void read_row(const Heads& x, const Place& place, int64_t width, Wide<T>* to) {
  constexpr int64_t kStep = kLanes<Wide<T>>;
  const T* from = x.at<T>(place.batch, place.token, place.head);
  int64_t i = 0;
  for (; i + kStep <= width; i += kStep) store(to + i, load_wide(from + i));
  for (; i < padded(width); i += kStep) {
    store(to + i, i < width ? load_wide(from + i, width - i) : Vector<Wide<T>>{});
  }
}

template <class T>
[[gnu::noinline]] void write_row(const Heads& x, const Place& place, int64_t width, const Wide<T>* from,
                                 Wide<T> factor) {
  T* to = x.at<T>(place.batch, place.token, place.head);
  for (int64_t i = 0; i < width; i += kLanes<Wide<T>>) {
    store_narrowed(to + i, load(from + i) * factor, width - i);
  }
}

// All that the workers know of the dtype, so that one copy of them serves f16, bf16 and f32.
template <class W>
struct RowAccess {
  decltype(&read_row<W>) read;
  decltype(&write_row<W>) write;
  int64_t element_bytes;

  [[gnu::noinline]] void read_keys(const Heads& x, int64_t width, const AttentionTask& task, int64_t group,
                                   Range keys, Rows<W> to) const {
    for (int64_t i = 0; i < keys.size(); ++i) {
      read(x, place_of_key(task, group, keys.begin + i), width, to[i]);
    }
  }

  [[gnu::noinline]] void read_rows(const Heads& x, int64_t width, const AttentionTask& task, int64_t group,
                                   Range rows, Rows<W> to) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      read(x, place_of_row(task, group, rows.begin + i), width, to[i]);
    }
  }
};

// to += factor * from, where `to` is padded.
template <class W>
[[gnu::noinline]] void add_row(W* to, const W* from, int64_t width, W factor) {
  for (int64_t i = 0; i < width; i += kLanes<W>) {
    store(to + i, multiply_add(broadcast(factor), load_wide(from + i, width - i), load(to + i)));
  }
}

// For whole vectors of rows and columns.
template <class W>
[[gnu::noinline]] void transpose_rows(Rows<W> from, int64_t rows, int64_t columns, Rows<W> to) {
  for (int64_t row = 0; row < rows; row += kLanes<W>) {
    for (int64_t column = 0; column < columns; column += kLanes<W>) {
      Square<W> square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<W>; ++i) square[i] = load(from[row + i] + column);
      transpose<W>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<W>; ++i) store(to[column + i] + row, square[i]);
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
