#pragma once

#include <limits>

#include "core/kernels/visit_dtype.h"
#include "ops/topk/topk_params.h"

namespace backreel::detail {

// The stable order of each row of dense values [rows, length].
struct SortParams {
  DType dtype;
  const void* values;
  int64_t rows, length;
  bool descending;
  int64_t* indices;

  int key_bits() const { return 8 * static_cast<int>(element_size(dtype)); }

  // Lower for a value that comes earlier, and no wider than T.
  template <class T>
  BACKREEL_HOST_DEVICE uint64_t key_at(int64_t offset) const {
    const T value = static_cast<const T*>(values)[offset];
    if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<T>;
      const auto as_bits = [](int64_t number) { return static_cast<uint64_t>(number); };
      return descending ? as_bits(Limits::max()) - as_bits(value) : as_bits(value) - as_bits(Limits::min());
    } else {
      return rank_key(value, !descending);
    }
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
