#pragma once

#include <backreel/tensor.h>

#include <cstdint>
#include <optional>

namespace backreel {

/// Which keys each query of `attention` sees, and how its scores are scaled.
struct AttentionOptions {
  /// Query i sees the keys up to i + S - T, so that one new token sees a whole cache.
  bool causal = false;
  std::optional<double> scale = {};  ///< Multiplies the scores. The default is 1 / sqrt(D).
  /// With `causal`, a query sees this many latest keys, its own included. 0 stands for all.
  std::int64_t window = 0;
  /// The boundaries of packed sequences, from 0 to T, each of which attends to itself alone. B is 1, and S
  /// is T.
  Tensor cu_seqlens = {};
  /// [B]: stands in for S, row by row. What lies past it is never used, and gets a zero gradient.
  Tensor kv_lengths = {};
};

/// softmax(scale * q k^T) v, fused, in memory that is linear in the length. `q` is [B, T, H, D], `k` is
/// [B, S, G, D], `v` is [B, S, G, Dv], and the result is [B, T, H, Dv]. G divides H, and head h reads group
/// h / (H / G). A query that sees no key gives zeros.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// How the scores of `sparse_attention` are scaled.
struct SparseAttentionOptions {
  std::optional<double> scale = {};  ///< Multiplies the scores. The default is 1 / sqrt(D).
};

/// attention() in which each query sees only the keys that it lists. `indices` is [B, T, G, count], or has 1
/// for G. They come in any order, -1 is padding, and a key that is listed twice counts twice. `v` may be a
/// view of `k`.
Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                        const SparseAttentionOptions& options = {});

}  // namespace backreel
