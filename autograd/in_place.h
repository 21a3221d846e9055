#pragma once

#include "core/tensor/checks.h"

namespace backreel::detail {

// Throws for a tensor that is undefined or tracked, or whose elements repeat.
void check_writable(const Checks& check, const Tensor& destination);

}  // namespace backreel::detail
