#pragma once

#include <backreel/attention.h>
#include <backreel/tensor.h>

namespace backreel::reference {

/// As backreel::attention.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// What attention_backward() and sparse_attention_backward() return.
struct AttentionGrads {
  /// @{ The gradients of q, k and v.
  Tensor dq, dk, dv;
  /// @}
};
/// The backward of attention(), where `dy` is the gradient of its result.
AttentionGrads attention_backward(const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                                  const AttentionOptions& options = {});

/// As backreel::sparse_attention.
Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                        const SparseAttentionOptions& options = {});

/// The backward of sparse_attention(). `dk` and `dv` stay apart even where `v` is a view of `k`.
AttentionGrads sparse_attention_backward(const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                                         const Tensor& indices, const SparseAttentionOptions& options = {});

}  // namespace backreel::reference
