#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// exp(x) over its sum along `dim`, without overflow. A row that is all -inf gives zeros.
Tensor softmax(const Tensor& x, int dim);
/// The logarithm of softmax(), without underflow.
Tensor log_softmax(const Tensor& x, int dim);

/// x / sqrt(mean(x^2) + eps) * gain, over the last axis. `gain` is [width], and may be f32 with 16-bit x.
Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps = 1e-5);

/// (x - mean) / sqrt(variance + eps) * gain + bias, over the last axis. The variance is the biased one.
/// `gain` and `bias` are [width] or undefined, and may be f32 with 16-bit x.
Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias = {}, double eps = 1e-5);
/// layer_norm(), with a mean and a variance for each of `groups` equal parts of the last axis. Each row
/// stands alone, as in PyTorch for an input of [rows, width].
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& gain, const Tensor& bias = {},
                  double eps = 1e-5);

/// How a loss reduces its terms. A mean or a sum is f32 for 16-bit input, and 0 if there are no terms.
enum class Reduction { mean, sum, none };

/// For cross_entropy() and mse_loss().
struct LossOptions {
  Reduction reduction = Reduction::mean;  ///< With `none`, the loss is a tensor of the terms.
};

/// The loss of logits [n, classes] for targets [n]. A row whose target is -100 has a term of 0, and does not
/// count towards the mean.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const LossOptions& options = {});

/// The squared difference of two tensors of one shape.
Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options = {});

}  // namespace backreel
