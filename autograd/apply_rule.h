#pragma once

#include <backreel/autograd.h>

#include <vector>

#include "core/tensor/checks.h"

namespace backreel::detail {

// Runs an op's gradient rule off the tape, for a framework that has kept the saved tensors itself. `grads`
// are those of the op's outputs. The result has a gradient for each input that `needs` marks.
Tensors apply_rule(const Checks& check, const Recording& call, const Tensors& grads,
                   const std::vector<bool>& needs);

}  // namespace backreel::detail
