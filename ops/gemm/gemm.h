#pragma once

#include <backreel/tensor.h>

// The GEMM that ops are built from. Nothing here is recorded, and no argument is checked.
namespace backreel::detail {

// out = a times b, plus the addend if there is one. The operands are both 2-D, or both 3-D with one batch
// size. `out` is dense, in any shape that holds the product, and the addend is like it and may be it.
void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& addend = {});

// A view with the last two axes swapped.
Tensor transposed(const Tensor& matrices);

}  // namespace backreel::detail
