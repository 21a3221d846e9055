#pragma once

#include <cstdint>

#include "core/kernels/fault.h"

namespace backreel::detail {

// A dense index argument of i32 or i64, read without converting it first.
struct IndexView {
  const void* data = nullptr;  // Null where the argument is absent.
  bool is_64_bit = false;

  BACKREEL_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  BACKREEL_HOST_DEVICE int64_t at_or(int64_t i, int64_t absent) const {
    return data != nullptr ? (*this)[i] : absent;
  }
};

// Indices that must lie in [0, limit). The limit is above 0 wherever there are any.
struct BoundedIndices {
  IndexView values;
  int64_t limit;
  FaultSink out_of_range;

  // A bad index is reported and read as 0, which keeps a kernel in bounds.
  BACKREEL_HOST_DEVICE int64_t operator[](int64_t i) const {
    const int64_t index = values[i];
    if (index >= 0 && index < limit) return index;
    out_of_range.raise(limit - 1, i, index);
    return 0;
  }

  // The same without the report, whose branch would keep a GPU from overlapping its loads.
  BACKREEL_HOST_DEVICE int64_t unreported(int64_t i) const {
    const int64_t index = values[i];
    return index >= 0 && index < limit ? index : 0;
  }
};

}  // namespace backreel::detail
