#pragma once

#include <backreel/token_shift.h>

#include "core/tensor/checks.h"

namespace backreel::detail {

// The cache of token_shift_cached() alone, with its checks and its gradient.
Tensor next_cache(const Checks& check, const Tensor& x, const ShiftOptions& options);

}  // namespace backreel::detail
