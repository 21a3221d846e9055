#pragma once

#include <backreel/moe.h>
#include <backreel/tensor.h>

namespace backreel::reference {

/// As backreel::moe, but no intermediate is rounded to the dtype of x.
Tensor moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down, const MoeOptions& options = {});

/// What moe_backward() returns. The residual's gradient is `dy` itself.
struct MoeGrads {
  /// @{ The gradients of x, the router's weights and the two matrices.
  Tensor dx, dweights, dgate_up, ddown;
  /// @}
};
/// The backward of moe(), where `dy` is the gradient of its result.
MoeGrads moe_backward(const Tensor& dy, const Tensor& x, const Tensor& experts, const Tensor& weights,
                      const Tensor& gate_up, const Tensor& down, const MoeOptions& options = {});

}  // namespace backreel::reference
