#pragma once

#include "tools/check/common.h"

namespace checker {

// Dense f64, of shapes that the reference has accepted. An undefined state stands for zeros.
struct Rwkv7Inputs {
  Tensor r, w, k, v, a, b, state, dy, dstate_out;
  std::vector<std::int64_t> starts;  // Each sequence's first token among all, and then their number.
  double scale;
};

// The size that each element's rounding error follows.
struct Rwkv7Scales {
  Tensor y, state_out, dr, dw, dk, dv, da, db, dstate;
};

// Without `dy`, those of the gradients are not worked out.
Rwkv7Scales rwkv7_scales(const Rwkv7Inputs& in);

}  // namespace checker
