#pragma once

#include <backreel/nn.h>
#include <backreel/tensor.h>

namespace backreel {

/// cross_entropy(linear(x, weight), targets), for x [n, width] and `weight` [classes, width], without ever
/// holding all the logits. A mean or a sum forms its gradients during this call, so evaluate under NoGrad.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const LossOptions& options = {});

}  // namespace backreel
