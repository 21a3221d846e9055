#pragma once

#include <backreel/tensor.h>

/// @file
/// Elementwise ops. Two tensors must have the same dtype and device, and their shapes broadcast. Only 0-D
/// floats may differ in dtype, and are promoted to the wider. A double used with an integer tensor must be a
/// whole number that the dtype holds, except in comparisons, and with i64 its magnitude must be below 2^53.
/// Integers wrap around. Division, `pow`, `sqrt`, transcendentals and activations but `relu` need floats.
namespace backreel {

// For floats and integers.

/// The negative.
Tensor operator-(const Tensor& x);
/// @{ The sum.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator+(const Tensor& a, double b);
Tensor operator+(double a, const Tensor& b);
/// @}
/// @{ The difference.
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, double b);
Tensor operator-(double a, const Tensor& b);
/// @}
/// @{ The elementwise product; see also matmul().
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, double b);
Tensor operator*(double a, const Tensor& b);
/// @}
Tensor abs(const Tensor& x);     ///< The absolute value, whose gradient at 0 is 0.
Tensor square(const Tensor& x);  ///< x * x.
Tensor relu(const Tensor& x);    ///< `max(x, 0)`, whose gradient at 0 is 0.
/// Limits each element to [low, high]. Pass an infinity to leave one side open.
Tensor clamp(const Tensor& x, double low, double high);
/// @{ The larger or smaller of each pair. NaN propagates, and a tie shares the gradient evenly.
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor maximum(const Tensor& a, double b);
Tensor minimum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, double b);
/// @}

// For floats.

/// @{ The quotient.
Tensor operator/(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, double b);
Tensor operator/(double a, const Tensor& b);
/// @}
Tensor pow(const Tensor& x, double exponent);     ///< x to a fixed power.
Tensor pow(double base, const Tensor& exponent);  ///< A fixed number to each power.
Tensor sqrt(const Tensor& x);                     ///< The square root.
Tensor rsqrt(const Tensor& x);                    ///< 1 / sqrt(x).
Tensor exp(const Tensor& x);                      ///< e to the power x.
Tensor log(const Tensor& x);                      ///< The natural logarithm.
Tensor sin(const Tensor& x);                      ///< The sine, of radians.
Tensor cos(const Tensor& x);                      ///< The cosine, of radians.
Tensor tanh(const Tensor& x);                     ///< The hyperbolic tangent.
Tensor sigmoid(const Tensor& x);                  ///< 1 / (1 + exp(-x)).
Tensor squared_relu(const Tensor& x);             ///< square(relu(x)) in one pass.
Tensor silu(const Tensor& x);                     ///< x * sigmoid(x).
Tensor gelu(const Tensor& x);                     ///< x times the normal CDF at x: the exact form.
Tensor gelu_tanh(const Tensor& x);                ///< Its approximation by tanh, as in GPT-2.

/// Out of reach of argument-dependent lookup, so that a program's own op of the same name is not ambiguous.
namespace qualified {
Tensor softplus(const Tensor& x);  ///< log(1 + exp(x)), without overflow. Call it as backreel::softplus.
}  // namespace qualified
using namespace qualified;

/// silu(gate) * up, in one pass forward and one backward. It saves only its inputs, and reads the halves of a
/// last axis, as from split(), in place.
Tensor swiglu(const Tensor& gate, const Tensor& up);

/// Zeroes each element with probability `p`, even a NaN, and divides the others by 1 - p. With p = 0, as for
/// evaluation, it returns `x` itself. The mask follows manual_seed(), and is not saved for backward.
Tensor dropout(const Tensor& x, double p);

/// @{ Compares each pair, in any dtype, giving booleans. A double is first rounded to a float tensor's dtype.
/// NaN is unequal to everything. To compare whole tensors, see assert_equal().
Tensor operator==(const Tensor& a, const Tensor& b);
Tensor operator==(const Tensor& a, double b);
Tensor operator==(double a, const Tensor& b);
Tensor operator!=(const Tensor& a, const Tensor& b);
Tensor operator!=(const Tensor& a, double b);
Tensor operator!=(double a, const Tensor& b);
Tensor operator<(const Tensor& a, const Tensor& b);
Tensor operator<(const Tensor& a, double b);
Tensor operator<(double a, const Tensor& b);
Tensor operator<=(const Tensor& a, const Tensor& b);
Tensor operator<=(const Tensor& a, double b);
Tensor operator<=(double a, const Tensor& b);
Tensor operator>(const Tensor& a, const Tensor& b);
Tensor operator>(const Tensor& a, double b);
Tensor operator>(double a, const Tensor& b);
Tensor operator>=(const Tensor& a, const Tensor& b);
Tensor operator>=(const Tensor& a, double b);
Tensor operator>=(double a, const Tensor& b);
/// @}

Tensor operator~(const Tensor& x);                   ///< Logical not, of booleans.
Tensor operator&(const Tensor& a, const Tensor& b);  ///< Logical and, of booleans.
Tensor operator|(const Tensor& a, const Tensor& b);  ///< Logical or, of booleans.

/// @{ `a` where the boolean condition holds, else `b`.
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
Tensor where(const Tensor& condition, const Tensor& a, double b);
Tensor where(const Tensor& condition, double a, const Tensor& b);
/// @}

}  // namespace backreel
