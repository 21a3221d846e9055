#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// exp(x) over its sum along `dim`, without overflow.
Tensor softmax(const Tensor& x, int dim);
/// The logarithm of that, without underflow.
Tensor log_softmax(const Tensor& x, int dim);

/// x / sqrt(mean(x^2) + eps) * gain, over the last axis. `gain` is [width].
Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps = 1e-5);

/// What a loss makes of its terms: their mean, their sum, or a tensor of them.
enum class Reduction { mean, sum, none };

/// How a loss is given.
struct LossOptions {
  Reduction reduction = Reduction::mean;
};

/// The loss of logits [n, classes] for targets [n]. A row whose target is -100 has a term of 0, and does not
/// count towards the mean, which is NaN if no row does.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const LossOptions& options = {});

/// The squared difference of two tensors of one shape.
Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options = {});

}  // namespace backreel
