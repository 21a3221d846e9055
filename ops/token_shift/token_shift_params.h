#pragma once

#include <backreel/dtype.h>

#include "ops/common/sequences.h"

namespace backreel::detail {

// out[t] = in[t - 1] - in[t], with carry_in before each sequence; carry_out gets each sequence's last row.
// Backward is the same with time reversed: dy and the new cache's gradient in, dx and the old cache's out.
struct TokenShiftParams {
  DType dtype;
  bool reversed;
  Sequences sequences;
  int64_t width;
  const void* in;        // [tokens, width]
  const void* carry_in;  // [sequences, width], or null for zeros.
  void* out;             // Either output may be null.
  void* carry_out;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
