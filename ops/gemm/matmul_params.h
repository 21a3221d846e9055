#pragma once

#include <backreel/dtype.h>

#include "ops/gemm/matrix.h"

namespace backreel::detail {

// out [batch, m, n] = a [batch, m, k] times b [batch, k, n], plus the addend. No size is 0.
struct MatmulParams {
  DType dtype;
  DType out_dtype;  // The same, or f32 for 16-bit operands.
  Matrices a, b;
  const void* addend;  // Laid out like `out`, which it may be. Null for none.
  void* out;
  int64_t batch, m, n, k;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
