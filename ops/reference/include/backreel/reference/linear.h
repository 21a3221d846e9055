#pragma once

#include <backreel/nn.h>
#include <backreel/tensor.h>

namespace backreel::reference {

/// As backreel::linear.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// What linear_backward() and linear_cross_entropy_backward() return.
struct LinearGrads {
  /// @{ The gradients of x (dgrad), the weight (wgrad), and a bias if one were added to the product.
  Tensor dx, dweight, dbias;
  /// @}
};
/// The backward of linear(), where `dy` is the gradient of its result.
LinearGrads linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight);

/// As backreel::linear_cross_entropy, but the logits are not rounded to the dtype of x.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const LossOptions& options = {});

/// The backward of linear_cross_entropy(), where `dloss` is the gradient of its result.
LinearGrads linear_cross_entropy_backward(const Tensor& dloss, const Tensor& x, const Tensor& weight,
                                          const Tensor& targets, const LossOptions& options = {});

}  // namespace backreel::reference
