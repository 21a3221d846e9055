#pragma once

#include <backreel/tensor.h>

#include <cstdint>

// In both ops NaN ranks above +inf, -0 equals +0, and the lower position wins a tie, so the answer is unique.
namespace backreel {

/// For scores [batch, seq, kv, groups], the k best kv positions within each window [starts, ends), as
/// i32 [batch, seq, groups, k] in ascending order, padded with -1. `starts` and `ends` are [batch, seq];
/// an undefined one leaves that side open.
Tensor topk_selector(const Tensor& scores, const Tensor& starts, const Tensor& ends, std::int64_t k);

/// Which elements `topk` takes, and in what order.
struct TopKOptions {
  int dim = -1;
  bool largest = true;
  /// Best first; else in ascending index.
  bool sorted = true;
};

/// What `topk` gives: x's shape, with k along the axis.
struct TopK {
  Tensor values, indices;
};

/// The k best along one axis. The values carry a gradient, and the indices are i64.
TopK topk(const Tensor& x, std::int64_t k, const TopKOptions& options = {});

}  // namespace backreel
