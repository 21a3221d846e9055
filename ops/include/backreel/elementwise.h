#pragma once

#include <backreel/tensor.h>

// Two tensors must have one dtype and device, and their shapes broadcast. Only floats of no axes may differ
// in dtype, and combine in the wider. A double beside an integer tensor must be a whole number that the dtype
// holds, except in comparisons, and beside i64 it must be below 2^53 in size. Integers wrap around.
namespace backreel {

// For floats and integers.

/// The negative.
Tensor operator-(const Tensor& x);
/// The sum.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator+(const Tensor& a, double b);
Tensor operator+(double a, const Tensor& b);
/// The difference.
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, double b);
Tensor operator-(double a, const Tensor& b);
/// The product of each pair; see also matmul.
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, double b);
Tensor operator*(double a, const Tensor& b);
/// The absolute value, whose gradient at 0 is 0.
Tensor abs(const Tensor& x);
/// x * x.
Tensor square(const Tensor& x);
/// max(x, 0), whose gradient at 0 is 0.
Tensor relu(const Tensor& x);
/// Limits each element to [low, high]. Pass an infinity to leave one side open.
Tensor clamp(const Tensor& x, double low, double high);
/// The larger of each pair. NaN wins, and a tie shares the gradient evenly.
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor maximum(const Tensor& a, double b);
/// The smaller of each pair, likewise.
Tensor minimum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, double b);

// For floats.

/// The quotient.
Tensor operator/(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, double b);
Tensor operator/(double a, const Tensor& b);
/// x to a fixed power.
Tensor pow(const Tensor& x, double exponent);
/// The square root.
Tensor sqrt(const Tensor& x);
/// e to the power x.
Tensor exp(const Tensor& x);
/// The natural logarithm.
Tensor log(const Tensor& x);
/// The sine, of radians.
Tensor sin(const Tensor& x);
/// The cosine, of radians.
Tensor cos(const Tensor& x);
/// The hyperbolic tangent.
Tensor tanh(const Tensor& x);
/// 1 / (1 + exp(-x)).
Tensor sigmoid(const Tensor& x);
/// square(relu(x)) in one pass.
Tensor squared_relu(const Tensor& x);
/// x * sigmoid(x).
Tensor silu(const Tensor& x);
/// x times the normal distribution function at x: the exact form, with erf.
Tensor gelu(const Tensor& x);

// For every dtype, giving booleans. A double is first rounded to a float tensor's dtype.

/// Compare each pair. NaN is unequal to everything. To compare whole tensors, see assert_equal.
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

// For booleans.

/// Not.
Tensor operator~(const Tensor& x);
/// And.
Tensor operator&(const Tensor& a, const Tensor& b);
/// Or.
Tensor operator|(const Tensor& a, const Tensor& b);

/// `a` where the boolean condition holds, else `b`.
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
Tensor where(const Tensor& condition, const Tensor& a, double b);
Tensor where(const Tensor& condition, double a, const Tensor& b);

}  // namespace backreel
