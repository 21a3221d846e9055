#pragma once

#include "core/tensor/checks.h"
#include "ops/optim/clipping_params.h"

namespace backreel::detail {

// The first pass of clipping, which sums the squares of the parameters' gradients.
struct MeasuredGradients {
  MeasuredGradients(const Checks& check, const Tensors& parameters, double max_norm);

  Tensors grads;
  Tensor norm;  // The kernel that is given `clipping` writes it. Without gradients it is already 0.
  TensorList<const ListedGradient> list{};
  Clipping clipping{};

 private:
  Tensor table_, total_;
};

}  // namespace backreel::detail
