#pragma once

#include <backreel/tensor.h>

#include <concepts>

// Without a dim, each reduces all elements to a scalar. The deleted forms catch a forgotten dim.
namespace backreel {

/// Integers and booleans sum to i64.
Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, int dim, bool keepdim = false);
Tensor sum(const Tensor&, std::same_as<bool> auto) = delete;

Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, int dim, bool keepdim = false);
Tensor mean(const Tensor&, std::same_as<bool> auto) = delete;

// In the rest NaN wins, the lowest index wins a tie, and indices are i64.

struct Extremes {
  Tensor values, indices;
};

/// Equal extremes share the gradient evenly.
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);
/// The gradient goes to the index returned.
Extremes max(const Tensor& x, int dim, bool keepdim = false);
Extremes min(const Tensor& x, int dim, bool keepdim = false);
Extremes max(const Tensor&, std::same_as<bool> auto) = delete;
Extremes min(const Tensor&, std::same_as<bool> auto) = delete;

/// A row-major position among all elements.
Tensor argmax(const Tensor& x);
Tensor argmin(const Tensor& x);
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
Tensor argmin(const Tensor& x, int dim, bool keepdim = false);
Tensor argmax(const Tensor&, std::same_as<bool> auto) = delete;
Tensor argmin(const Tensor&, std::same_as<bool> auto) = delete;

}  // namespace backreel
