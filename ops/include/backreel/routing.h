#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// Sorts the choices of a mixture-of-experts router into the consecutive groups that gmm takes.
/// Each (token, choice) pair gets one row; within an expert, rows keep the tokens' order.
class Routing {
 public:
  /// `experts` is [tokens, choices], as from topk, with values below `expert_count`. A slot whose expert is
  /// -1 gets a row of zeros at the end of the last group, which `combine` ignores.
  Routing(const Tensor& experts, std::int64_t expert_count);

  /// i64 [expert_count]: how many rows each expert has.
  const Tensor& batch_sizes() const { return batch_sizes_; }

  /// Copies each token of x [tokens, width] to its rows, giving [tokens * choices, width].
  Tensor dispatch(const Tensor& x) const;

  /// Sums each token's rows of y [tokens * choices, width], scaled by weights [tokens, choices].
  /// A residual [tokens, width] is added in the same pass. The weights may be f32 with 16-bit y.
  Tensor combine(const Tensor& y, const Tensor& weights, const Tensor& residual = {}) const;

 private:
  Tensor batch_sizes_, row_of_slot_;
};

}  // namespace backreel
