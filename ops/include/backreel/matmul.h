#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// Multiplies the last two axes and broadcasts the rest. A 1-D operand is a row on the left and a column
/// on the right. 16-bit inputs accumulate in f32, and f32 never drops to TF32.
Tensor matmul(const Tensor& a, const Tensor& b);

/// addend + matmul(a, b) in one pass, for `a` [..., M, K] and `b` [K, N]. The addend, such as a residual or a
/// bias, broadcasts to the result, and may be f32 with 16-bit operands.
Tensor addmm(const Tensor& addend, const Tensor& a, const Tensor& b);

/// x times the transpose of `weight` [out, in], plus the bias [out] if there is one, for x [..., in].
/// The bias may be f32 with 16-bit x.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace backreel
