#pragma once

#include <backreel/tensor.h>

#include "core/tensor/checks.h"

// No conversion to an integer type wraps around.
namespace backreel::detail {

// Range-checks a narrowing cast between integers. A GPU reports a bad value as it does a bad index.
void check_cast(const Tensor& source, DType to);

// Writes the elements to the host in row-major order, and throws for one that the type cannot hold.
void read_integers(const Checks& check, const Tensor& source, HostType type, void* host);

}  // namespace backreel::detail
