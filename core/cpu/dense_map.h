#pragma once

#include <backreel/dtype.h>

#include "core/kernels/map_params.h"

namespace backreel::detail::cpu {

// An elementwise function's loop over dense arrays, with its types erased.
struct DenseMap {
  using Arrays = std::array<void*, Operands::kMaxCount>;  // The output comes first.
  using DTypes = std::array<DType, Operands::kMaxCount>;

  void (*loop)(const void* function, const Arrays& arrays, int64_t length);
  const void* function;
  size_t arrays;
  DTypes dtypes;
};

// Between f32 and a narrow float, either way.
DenseMap conversion(DType to, DType from);

// Applies a map to operands of any layout, by way of small dense blocks. An operand that the loop takes in 32
// bits is converted from or to f32 if `stored` says that it is a narrow float.
void map_operands(const Operands& operands, const DenseMap& map, const DenseMap::DTypes& stored);

}  // namespace backreel::detail::cpu
