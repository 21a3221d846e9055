#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// How `sort` and `argsort` order elements.
struct SortOptions {
  int dim = -1;             ///< The axis to sort along.
  bool descending = false;  ///< Largest first.
};

/// What sort() returns.
struct Sorted {
  /// @{ Each has x's shape. The values carry a gradient, and the indices are their i64 positions in x.
  Tensor values, indices;
  /// @}
};

/// Sorts floats or integers along one axis. It is stable in both directions: equal elements keep their order.
/// As in topk(), NaN ranks above +inf, and -0 equals +0.
Sorted sort(const Tensor& x, const SortOptions& options = {});

/// The indices of sort() alone.
Tensor argsort(const Tensor& x, const SortOptions& options = {});

}  // namespace backreel
