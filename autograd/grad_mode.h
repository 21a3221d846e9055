#pragma once

#include <backreel/autograd.h>

#include "core/util/override.h"

namespace backreel::detail {

// Turns recording on while the result lives, even inside NoGrad.
[[nodiscard]] Override<bool> enable_grad();

// Whether an op called now would record a gradient for this input.
inline bool is_tracked(const Tensor& input) { return input.requires_grad() && is_grad_enabled(); }

// For a Recording's `saved`: keeps a tensor only if the gradient that reads it will be wanted.
inline Tensor keep_for(const Tensor& input, const Tensor& kept) {
  return is_tracked(input) ? kept : Tensor{};
}

}  // namespace backreel::detail
