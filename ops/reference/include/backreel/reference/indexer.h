#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel::reference {

/// As backreel::indexer_scores.
Tensor indexer_scores(const Tensor& q, const Tensor& k, const Tensor& weights);

/// What indexer_scores_backward() returns.
struct IndexerGrads {
  /// @{ The gradients of q, k and the weights.
  Tensor dq, dk, dweights;
  /// @}
};
/// The backward of indexer_scores(), where `dscores` is the gradient of its result.
IndexerGrads indexer_scores_backward(const Tensor& dscores, const Tensor& q, const Tensor& k,
                                     const Tensor& weights);

/// As backreel::indexer_topk. Scores are compared in f64, so of two that lie within a rounding of each other
/// it may keep the other.
Tensor indexer_topk(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& starts,
                    const Tensor& ends, std::int64_t count);

}  // namespace backreel::reference
