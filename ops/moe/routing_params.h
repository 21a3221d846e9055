#pragma once

#include "core/kernels/convert.h"
#include "ops/common/index_view.h"
#include "ops/common/row_params.h"

// Slot s is choice s % choices of token s / choices. A row is a slot's position once they are sorted by
// expert.
namespace backreel::detail {

// The sort is stable.
struct RoutingParams {
  BoundedIndices experts;  // By slot.
  int64_t slots;
  int64_t* batch_sizes;  // By expert.
  int64_t* row_of_slot;

  void run(Cpu) const;
  void run(Gpu) const;
};

struct Slots {
  const int64_t* row_of;
  int64_t choices;
  const void* weights;   // Null for ones.
  bool weights_are_f32;  // Else of the rows' dtype.

  template <class T>
  BACKREEL_HOST_DEVICE Wide<T> weight(int64_t slot) const {
    if (weights == nullptr) return 1;
    if (NarrowFloat<T> && weights_are_f32) return static_cast<const float*>(weights)[slot];
    return widen(static_cast<const T*>(weights)[slot]);
  }
};

// For RowParams, over the slots. Each one's row becomes its token times its weight.
struct SpreadToRows {
  DType dtype;
  Slots slots;
  const void* tokens;
  void* rows;                // May be null.
  const void* earlier_rows;  // Unless null, `dots` gets the product of each slot's row here with its token.
  void* dots;
  DType dots_dtype;

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t slot) const {
    const int64_t row = slots.row_of[slot];
    const Wide<T> weight = slots.weight<T>(slot);
    const auto token = team.load(tokens, slot / slots.choices);
    const auto earlier = team.load_or_zeros(earlier_rows, row);
    if (rows != nullptr) team.store(rows, row, [&](auto i) { return token[i] * weight; });
    if (earlier_rows == nullptr) return;
    const double dot = team.sum([&](auto i) { return token[i] * earlier[i]; });
    if (team.is_leader()) store_float(dots_dtype, dots, slot, dot);
  }
};

// Each token gets the weighted sum of its slots' rows, and then its addend. The matrices are as for
// RowParams.
struct CollectRowsParams {
  DType dtype;
  Slots slots;
  int64_t tokens, width;
  const void* rows;
  const void* addend;  // May be null.
  void* out;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
