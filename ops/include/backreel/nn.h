#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// exp(x) over its sum along `dim`, without overflow. A row that is all -inf gives zeros.
Tensor softmax(const Tensor& x, int dim);
/// The logarithm of that, without underflow.
Tensor log_softmax(const Tensor& x, int dim);

/// x / sqrt(mean(x^2) + eps) * gain, over the last axis. `gain` is [width], and may be f32 beside 16-bit x.
Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps = 1e-5);

/// What a loss makes of its terms: their mean, their sum, or a tensor of them. The first two are f32 for
/// 16-bit input, and 0 over nothing.
enum class Reduction { mean, sum, none };

/// How a loss is given.
struct LossOptions {
  Reduction reduction = Reduction::mean;
};

/// The loss of logits [n, classes] for targets [n]. A row whose target is -100 has a term of 0, and does not
/// count towards the mean.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const LossOptions& options = {});

/// The squared difference of two tensors of one shape.
Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options = {});

}  // namespace backreel
