#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// The previous token minus this token, for x [B, T, D], with zeros before each sequence.
/// With `cu_seqlens` (S + 1 boundaries from 0 to T), B is 1 and holds S packed sequences.
Tensor token_shift(const Tensor& x, const Tensor& cu_seqlens = {});

/// x + mu * token_shift(x, cu_seqlens) in one pass, for mu [D]. Each channel slides from this token, at 0, to
/// the previous one, at 1. mu may be f32 beside 16-bit x.
Tensor token_mix(const Tensor& x, const Tensor& mu, const Tensor& cu_seqlens = {});

/// Where the sequences lie, and what came before them.
struct ShiftOptions {
  /// As for token_shift.
  Tensor cu_seqlens = {};
  /// What stands before each sequence: [sequences, D] or [sequences, 1, D].
  Tensor cache = {};
};

/// What `token_shift_cached` gives.
struct Shifted {
  /// `cache` is [sequences, D]: each sequence's last token, or its old cache if it is empty.
  Tensor y, cache;
};

/// token_shift for a stream that comes in pieces. Gradients flow through both caches; pass
/// `cache.detach()` to cut them.
Shifted token_shift_cached(const Tensor& x, const ShiftOptions& options = {});

}  // namespace backreel
