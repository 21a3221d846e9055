#pragma once

#include <backreel/tensor.h>

#include <concepts>

// Without a dim, each reduces all elements to a scalar.
namespace backreel {

/// Floats are summed in f64, and then cast. Integers and booleans sum to i64.
Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, int dim, bool keepdim = false);

/// The sum of floats over their count.
Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, int dim, bool keepdim = false);

/// log(sum(exp(x))) along `dim`, without overflow.
Tensor logsumexp(const Tensor& x, int dim, bool keepdim = false);

// In the rest NaN wins, the lowest index wins a tie, and indices are i64.

/// The largest or smallest element. Equal ones share the gradient evenly.
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);

/// The extremes along an axis, and where they lie on it.
struct Extremes {
  Tensor values, indices;
};

/// The gradient goes to the index returned.
Extremes max(const Tensor& x, int dim, bool keepdim = false);
Extremes min(const Tensor& x, int dim, bool keepdim = false);

/// The extreme's position: among all elements in row-major order, or along `dim`.
Tensor argmax(const Tensor& x);
Tensor argmin(const Tensor& x);
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
Tensor argmin(const Tensor& x, int dim, bool keepdim = false);

namespace detail {
template <class T>
concept NotADim = std::same_as<T, bool> || std::floating_point<T>;
}

/// These would pass for a dim: a `keepdim` without one, or a bound that was meant for `maximum` or `minimum`.
Tensor sum(const Tensor&, detail::NotADim auto) = delete;
Tensor mean(const Tensor&, detail::NotADim auto) = delete;
Tensor logsumexp(const Tensor&, detail::NotADim auto) = delete;
Extremes max(const Tensor&, detail::NotADim auto) = delete;
Extremes min(const Tensor&, detail::NotADim auto) = delete;
Tensor argmax(const Tensor&, detail::NotADim auto) = delete;
Tensor argmin(const Tensor&, detail::NotADim auto) = delete;

}  // namespace backreel
