#pragma once

#include <backreel/tensor.h>

namespace backreel {

Tensor softmax(const Tensor& x, int dim);
Tensor log_softmax(const Tensor& x, int dim);

/// x / sqrt(mean(x^2) + eps) * gain, over the last axis. `gain` is [width].
Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps = 1e-5);

/// The mean loss of logits [n, classes] for targets [n]. Rows whose target is -100 are left out.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets);

/// The mean squared difference of two tensors of one shape.
Tensor mse_loss(const Tensor& prediction, const Tensor& target);

}  // namespace backreel
