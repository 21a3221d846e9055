#pragma once

#include <backreel/dtype.h>

#include "ops/common/range.h"

namespace backreel::detail {

// Copies one triangle of each of some dense matrices, and zeroes the rest.
struct TriangleParams {
  DType dtype;
  const void* in;
  void* out;
  int64_t matrices, rows, columns;
  bool is_lower;
  int64_t diagonal;  // From -rows to columns.

  BACKREEL_HOST_DEVICE Range kept_columns(int64_t row) const {
    const Range all{0, columns};
    return is_lower ? Range{0, all.clamp(row + diagonal + 1)} : Range{all.clamp(row + diagonal), columns};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
