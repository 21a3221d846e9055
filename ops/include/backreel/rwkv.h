#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// The optional inputs of rwkv7().
struct Rwkv7Options {
  Tensor cu_seqlens = {};  ///< As for token_shift().
  Tensor state = {};       ///< Before each sequence: [sequences, H, K, V] in f32, or f64 for f64. Else zeros.
  double scale = 1;        ///< Of y.
};

/// What rwkv7() returns.
struct Rwkv7 {
  /// @{ `y` is like v. `state` follows each sequence's last token, and is the one passed in if it is empty.
  Tensor y, state;
  /// @}
};

/// RWKV-7's recurrence, with the arguments of flash-linear-attention's `chunk_rwkv7`. r, w, k, a and b are
/// [B, T, H, K], and v is [B, T, H, V]. For each head and token, with the old state S [K, V] on the right:
///
///     S = diag(exp(w)) S + b (a^T S) + k v^T
///     y = scale * r^T S
///
/// `w` is the logarithm of the decay, from -inf to 0, and may be f32 with 16-bit data. Gradients flow through
/// both states; pass `state.detach()` to cut them.
Rwkv7 rwkv7(const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
            const Tensor& b, const Rwkv7Options& options = {});

}  // namespace backreel
