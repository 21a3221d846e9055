#pragma once

#include <backreel/nn.h>
#include <backreel/tensor.h>

namespace backreel {

/// cross_entropy(linear(x, weight), targets), for x [n, width] and `weight` [classes, width], without ever
/// holding all the logits.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const LossOptions& options = {});

}  // namespace backreel
