#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// The previous token minus this token, for x [B, T, D], with zeros before each sequence.
/// With `cu_seqlens` (S + 1 boundaries from 0 to T), B is 1 and holds S packed sequences.
Tensor token_shift(const Tensor& x, const Tensor& cu_seqlens = {});

/// x + mu * token_shift(x, cu_seqlens) in one pass, for mu [D]. Each channel interpolates between this token,
/// at mu = 0, and the previous one, at mu = 1. `mu` may be f32 with 16-bit x.
Tensor token_mix(const Tensor& x, const Tensor& mu, const Tensor& cu_seqlens = {});

/// The optional inputs of token_shift_cached() and token_mixes().
struct ShiftOptions {
  Tensor cu_seqlens = {};  ///< As for token_shift().
  Tensor cache = {};       ///< The token before each sequence: [sequences, D] or [sequences, 1, D].
};

/// What token_shift_cached() returns.
struct Shifted {
  /// @{ `y` is like x. `cache` [sequences, D] is each sequence's last token, or its old cache if it is empty.
  Tensor y, cache;
  /// @}
};

/// token_shift() for sequences that arrive in chunks. Gradients flow through both caches; pass
/// `cache.detach()` to cut them.
Shifted token_shift_cached(const Tensor& x, const ShiftOptions& options = {});

/// What token_mixes() returns.
struct Mixes {
  Tensors y;     ///< A tensor like x for each row of mu.
  Tensor cache;  ///< As from token_shift_cached().
};

/// token_mix() with each row of mu [M, D], in one pass for up to six of them. The caches are those of
/// token_shift_cached().
Mixes token_mixes(const Tensor& x, const Tensor& mu, const ShiftOptions& options = {});

}  // namespace backreel
