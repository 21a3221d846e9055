#pragma once

#include "ops/gemm/matrix.h"
#include "ops/moe/activation_params.h"

namespace backreel::detail {

// The forward pass on a GPU for so few slots that an expert seldom has two. Each slot is then a pair of
// matrix-vector products, which need no sort. Every row of every matrix starts on a multiple of 16 bytes.
struct ExpertGemvsParams {
  HiddenLayer layer;
  ExpertIds experts;  // By slot.
  Slots slots;        // Only `pre` needs their rows.
  int64_t tokens, width;
  const void* x;
  Matrices gate_up, down;  // Row-major.
  const void* residual;    // May be null.
  void* pre;               // May be null.
  void* out;

  void run(Gpu) const;
};

}  // namespace backreel::detail
