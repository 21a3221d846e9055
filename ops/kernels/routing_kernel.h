#pragma once

#include "index_view.h"

namespace backreel::detail {

// Sorts slots by their expert, stably. Slot s is choice s % choices of token s / choices; a row is a
// position in the sorted order.
struct RoutingKernel {
  BoundedIndices experts;  // By slot.
  int64_t slots, choices;
  int64_t* batch_sizes;  // By expert.
  int64_t* row_of_slot;
  int64_t* slot_of_row;
  int64_t* token_of_row;

  BACKREEL_HOST_DEVICE void place(int64_t slot, int64_t row) const {
    row_of_slot[slot] = row;
    slot_of_row[row] = slot;
    token_of_row[row] = slot / choices;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
