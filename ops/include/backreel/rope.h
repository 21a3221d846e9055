#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// Which features `rope` pairs, and how fast each pair turns.
struct RopeOptions {
  double theta = 10000;      ///< Pair i of n = D / 2 has the frequency theta^(-i / n). D must be even.
  bool interleaved = false;  ///< Pairs are (2i, 2i + 1), not (i, i + n).
  /// [n], in radians for each position, in place of theta's: for scaled or partial variants. They rotate the
  /// first 2n features, and the rest pass through. They have any float dtype, and are on the CPU or on x's
  /// device. If they are tracked they get a gradient, for which x is saved, and must be on its device.
  Tensor frequencies = {};
};

/// Rotary position embedding: rotates each pair of features of x [B, T, H, D] by its frequency times the
/// token's position. `positions` is [T] or [B, T], and may be negative. Angles are formed in f64, whatever
/// x's dtype. Only the last axis of x need be contiguous to spare a copy.
Tensor rope(const Tensor& x, const Tensor& positions, const RopeOptions& options = {});

}  // namespace backreel
