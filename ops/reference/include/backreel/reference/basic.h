#pragma once

#include <backreel/sort.h>
#include <backreel/tensor.h>

#include <cstdint>
#include <vector>

/// @file
/// The reference's everyday ops. Each `_backward` takes `dy`, the gradient of the op's result, and gives that
/// of its float input.
namespace backreel::reference {

/// @{ As the op of the same name in backreel.
Tensor rsqrt(const Tensor& x);
Tensor rsqrt_backward(const Tensor& dy, const Tensor& x);
Tensor softplus(const Tensor& x);
Tensor softplus_backward(const Tensor& dy, const Tensor& x);
Tensor gelu_tanh(const Tensor& x);
Tensor gelu_tanh_backward(const Tensor& dy, const Tensor& x);
Tensor pow(double base, const Tensor& exponent);
Tensor pow_backward(const Tensor& dy, double base, const Tensor& exponent);
/// @}

/// As backreel::swiglu, for inputs of one shape.
Tensor swiglu(const Tensor& gate, const Tensor& up);
/// What swiglu_backward() returns.
struct SwigluGrads {
  /// @{ The gradients of gate and up.
  Tensor dgate, dup;
  /// @}
};
/// The backward of swiglu().
SwigluGrads swiglu_backward(const Tensor& dy, const Tensor& gate, const Tensor& up);

/// As backreel::dropout, with the elements to keep given. It is its own backward.
Tensor dropout(const Tensor& x, double p, const Tensor& keep);

/// @{ As backreel::tril and backreel::triu. Each is its own backward.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);
/// @}

/// @{ As backreel::split, but the parts are copies. backreel::unbind is this with sizes of 1, less the axis.
Tensors split(const Tensor& x, const std::vector<std::int64_t>& sizes, int dim = 0);
Tensor split_backward(const Tensors& dy, int dim = 0);
/// @}

/// @{ As backreel::sort, for values that f64 holds.
Sorted sort(const Tensor& x, const SortOptions& options = {});
Tensor sort_backward(const Tensor& dy, const Tensor& x, const SortOptions& options = {});
/// @}

/// @{ As backreel::bincount, but counts are f64 too.
Tensor bincount(const Tensor& x, std::int64_t length, const Tensor& weights = {});
Tensor bincount_backward(const Tensor& dy, const Tensor& x);
/// @}

/// The ops that reduce() stands for.
enum class ReduceOp {
  sum,        ///< backreel::sum.
  mean,       ///< backreel::mean.
  logsumexp,  ///< backreel::logsumexp.
  amax,       ///< backreel::amax.
  amin,       ///< backreel::amin.
  norm,       ///< backreel::norm.
};
/// @{ Reduces finite values over the axes listed, and keeps those with size 1.
Tensor reduce(ReduceOp op, const Tensor& x, const std::vector<int>& dims);
Tensor reduce_backward(const Tensor& dy, ReduceOp op, const Tensor& x, const std::vector<int>& dims);
/// @}

/// @{ As backreel::normalize, for an `eps` above 0.
Tensor normalize(const Tensor& x, int dim, double eps = 1e-12);
Tensor normalize_backward(const Tensor& dy, const Tensor& x, int dim, double eps = 1e-12);
/// @}

}  // namespace backreel::reference
