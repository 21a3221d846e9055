#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// For scores [batch, seq, kv, groups], the kv positions of the k largest in each window [starts, ends), as
/// i32 [batch, seq, groups, k] in ascending order, padded with -1. `starts` and `ends` are [batch, seq];
/// an undefined one leaves that side open. Scores are ranked as by topk().
Tensor topk_selector(const Tensor& scores, const Tensor& starts, const Tensor& ends, std::int64_t k);

/// Which elements `topk` takes, and in what order.
struct TopKOptions {
  int dim = -1;         ///< The axis to select along.
  bool largest = true;  ///< If false, it takes the smallest.
  bool sorted = true;   ///< Best first. If false, in ascending order of index.
};

/// What topk() returns.
struct TopK {
  /// @{ Each has x's shape, with k along the axis. The values carry a gradient, and the indices are i64.
  Tensor values, indices;
  /// @}
};

/// The k largest or smallest elements along one axis. NaN ranks above +inf, -0 equals +0, and the lower
/// index wins a tie, so the result is unique.
TopK topk(const Tensor& x, std::int64_t k, const TopKOptions& options = {});

}  // namespace backreel
