#pragma once

#include <backreel/attention.h>
#include <backreel/tensor.h>

namespace backreel::reference {

/// As backreel::attention.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// What attention_backward() returns.
struct AttentionGrads {
  /// @{ The gradients of q, k and v.
  Tensor dq, dk, dv;
  /// @}
};
/// The backward of attention(), where `dy` is the gradient of its result.
AttentionGrads attention_backward(const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                                  const AttentionOptions& options = {});

}  // namespace backreel::reference
