#pragma once

#include "core/kernels/convert.h"
#include "ops/common/index_view.h"
#include "ops/common/range.h"
#include "ops/common/row_params.h"
#include "ops/common/zero_unused.h"

// Slot s is choice s % choices of token s / choices. Its row is its position after the sort by expert. A slot
// is empty if its expert is -1. Those sort last, and `row_of_slot` has the complement of their rows.
namespace backreel::detail {

// As keys to sort by.
struct ExpertIds {
  BoundedIndices ids;

  BACKREEL_HOST_DEVICE int64_t key_limit() const { return ids.limit + 1; }
  BACKREEL_HOST_DEVICE int64_t operator[](int64_t slot) const {
    return ids.values[slot] == -1 ? ids.limit : ids[slot];
  }
  BACKREEL_HOST_DEVICE int64_t unreported(int64_t slot) const {
    return ids.values[slot] == -1 ? ids.limit : ids.unreported(slot);
  }
};

// What a GEMM that gathers its rows knows of each.
struct alignas(8) RowSource {
  int32_t token;
  float weight;
};

struct Slots {
  int64_t* row_of;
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

struct RowsOfEmptySlots {
  const int64_t* row_of_slot;

  BACKREEL_HOST_DEVICE int64_t unused(int64_t slot) const { return ~row_of_slot[slot]; }
};
using ZeroEmptySlots = ZeroUnused<RowsOfEmptySlots, uint16_t>;

// The sort is stable.
struct RoutingParams {
  ExpertIds experts;  // By slot.
  int64_t count;      // Of slots.
  Slots slots;
  int64_t* batch_sizes;  // By expert.
  bool last_group_takes_empty_slots;
  RowSource* sources;  // By row, or null. There must be under 2^31 slots, and rows of `dtype`, with 16 bits.
  DType dtype;

  BACKREEL_HOST_DEVICE void place(int64_t slot, int64_t key, int64_t row) const {
    slots.row_of[slot] = key == experts.ids.limit ? ~row : row;
    if (sources == nullptr) return;
    sources[row] = {static_cast<int32_t>(slot) / static_cast<int32_t>(slots.choices),
                    dtype == f16 ? slots.weight<Half>(slot) : slots.weight<BFloat16>(slot)};
  }

  BACKREEL_HOST_DEVICE void set_size(int64_t key, Range rows) const {
    const int64_t last = experts.ids.limit - 1;
    if (key > last) return;
    batch_sizes[key] = (key == last && last_group_takes_empty_slots ? count : rows.end) - rows.begin;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// A RowParams functor over the slots: writes each slot's token, times its weight, to the slot's row. It is
// the forward of dispatch and the backward of combine. An empty slot gets zeros.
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
    const bool is_empty = row < 0;
    const Wide<T> weight = is_empty ? 0 : slots.weight<T>(slot);
    const auto token = group.load_or_zeros(is_empty ? nullptr : tokens, slot / slots.choices);
    const auto output = group.load_or_zeros(is_empty ? nullptr : expert_outputs, row);
    if (rows != nullptr) group.store(rows, is_empty ? ~row : row, [&](auto i) { return token[i] * weight; });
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
