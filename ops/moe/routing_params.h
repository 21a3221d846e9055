#pragma once

#include "core/kernels/convert.h"
#include "ops/common/index_view.h"
#include "ops/common/row_params.h"

// Slot s is choice s % choices of token s / choices. Its row is its position after the sort by expert.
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

// A RowParams functor over the slots: writes each slot's token, times its weight, to the slot's row. It is
// the forward of dispatch and the backward of combine.
struct PermuteTokens {
  DType dtype;
  Slots slots;
  const void* tokens;
  void* rows;                  // May be null.
  const void* expert_outputs;  // Unless null, grad_weights gets each row's dot product with its token.
  void* grad_weights;
  DType grad_weights_dtype;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t slot) const {
    const int64_t row = slots.row_of[slot];
    const Wide<T> weight = slots.weight<T>(slot);
    const auto token = group.load(tokens, slot / slots.choices);
    const auto output = group.load_or_zeros(expert_outputs, row);
    if (rows != nullptr) group.store(rows, row, [&](auto i) { return token[i] * weight; });
    if (expert_outputs == nullptr) return;
    const double dot = group.sum([&](auto i) { return token[i] * output[i]; });
    if (group.is_leader()) store_float(grad_weights_dtype, grad_weights, slot, dot);
  }
};

// Each token gets the weighted sum of its slots' rows, plus its addend. It is the forward of combine and the
// backward of dispatch. The matrices are aligned as for RowParams.
struct UnpermuteTokensParams {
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
