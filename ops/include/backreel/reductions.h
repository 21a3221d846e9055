#pragma once

#include <backreel/tensor.h>

#include <concepts>
#include <initializer_list>
#include <vector>

namespace backreel {

/// @{ The sum of all elements, or along `dim`. Floats accumulate in f64. Integers and booleans sum to i64.
Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, int dim, bool keepdim = false);
/// @}

/// @{ The mean of all elements, or along `dim`. It takes only floats.
Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, int dim, bool keepdim = false);
/// @}

/// log(sum(exp(x))) along `dim`, without overflow.
Tensor logsumexp(const Tensor& x, int dim, bool keepdim = false);

/// @{ The largest or smallest element. NaN propagates, and ties share the gradient evenly.
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);
/// @}

/// @{ The same along `dim`.
Tensor amax(const Tensor& x, int dim, bool keepdim = false);
Tensor amin(const Tensor& x, int dim, bool keepdim = false);
/// @}

/// @{ Over several axes at once, each listed once. As in PyTorch, an empty list stands for all of them.
Tensor sum(const Tensor& x, const std::vector<int>& dims, bool keepdim = false);
Tensor sum(const Tensor& x, std::initializer_list<int> dims, bool keepdim = false);
Tensor mean(const Tensor& x, const std::vector<int>& dims, bool keepdim = false);
Tensor mean(const Tensor& x, std::initializer_list<int> dims, bool keepdim = false);
Tensor logsumexp(const Tensor& x, const std::vector<int>& dims, bool keepdim = false);
Tensor logsumexp(const Tensor& x, std::initializer_list<int> dims, bool keepdim = false);
Tensor amax(const Tensor& x, const std::vector<int>& dims, bool keepdim = false);
Tensor amax(const Tensor& x, std::initializer_list<int> dims, bool keepdim = false);
Tensor amin(const Tensor& x, const std::vector<int>& dims, bool keepdim = false);
Tensor amin(const Tensor& x, std::initializer_list<int> dims, bool keepdim = false);
/// @}

/// The Euclidean norm along `dim`. No square overflows or underflows, and the gradient at zero is zero.
Tensor norm(const Tensor& x, int dim, bool keepdim = false);
/// x / max(norm(x, dim, true), eps), rounded once. Zeros stay zeros, even if `eps` is 0.
Tensor normalize(const Tensor& x, int dim, double eps = 1e-12);

/// What `max` and `min` return along an axis.
struct Extremes {
  /// @{ The largest or smallest elements, and their i64 indices along the axis.
  Tensor values, indices;
  /// @}
};

/// @{ Along `dim`, with indices chosen as by `argmax` and `argmin`. The gradient goes to the index returned.
Extremes max(const Tensor& x, int dim, bool keepdim = false);
Extremes min(const Tensor& x, int dim, bool keepdim = false);
/// @}

/// @{ The i64 index of the largest or smallest element: among all in row-major order, or along `dim`.
/// NaN wins, and the lowest index wins a tie.
Tensor argmax(const Tensor& x);
Tensor argmin(const Tensor& x);
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
Tensor argmin(const Tensor& x, int dim, bool keepdim = false);
/// @}

namespace detail {
template <class T>
concept NotADim = std::same_as<T, bool> || std::floating_point<T>;
}

/// @{ Refuses what would convert to a dim: a lone `keepdim` or `eps`, or a bound meant for `maximum` or
/// `minimum`.
Tensor sum(const Tensor&, detail::NotADim auto) = delete;
Tensor mean(const Tensor&, detail::NotADim auto) = delete;
Tensor logsumexp(const Tensor&, detail::NotADim auto) = delete;
Tensor amax(const Tensor&, detail::NotADim auto) = delete;
Tensor amin(const Tensor&, detail::NotADim auto) = delete;
Tensor norm(const Tensor&, detail::NotADim auto) = delete;
Tensor normalize(const Tensor&, detail::NotADim auto) = delete;
Extremes max(const Tensor&, detail::NotADim auto) = delete;
Extremes min(const Tensor&, detail::NotADim auto) = delete;
Tensor argmax(const Tensor&, detail::NotADim auto) = delete;
Tensor argmin(const Tensor&, detail::NotADim auto) = delete;
/// @}

}  // namespace backreel
