#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// How a router turns a token's logits into scores.
enum class RouterScores {
  softmax,  ///< Over all the experts.
  sigmoid,  ///< Of each logit.
};

/// How `route` chooses experts, and weighs them.
struct RouteOptions {
  RouterScores scores = RouterScores::softmax;  ///< A chosen expert's weight starts as its score.
  /// Divides a token's weights by their sum. With softmax scores, that is a softmax after the top-k.
  bool normalize = true;
  /// [E], added to the scores for the choice but not for the weights. It gets no gradient.
  Tensor bias = {};
  double scale = 1;  ///< Multiplies the weights, last.
};

/// What route() returns, and moe() takes.
struct Route {
  /// @{ Both are [T, K], best first. The experts are i64. The weights are f32, or f64 for f64 logits, and
  /// carry a gradient.
  Tensor experts, weights;
  /// @}
};

/// Chooses the K = `choices` experts of highest score for each token of `logits` [T, E], and weighs them.
/// Without a bias, they are those of topk(). A logit of -inf ranks last, and has a weight of 0.
Route route(const Tensor& logits, std::int64_t choices, const RouteOptions& options = {});

/// The auxiliary loss of the Switch Transformer, as an f32 scalar (f64 for f64): E times the sum, over the
/// experts, of each one's fraction of the slots in `experts` [T, K] times its mean probability. A token's
/// probabilities are its scores divided by their sum. The loss is 1 where the load is even.
/// A slot of -1 is not counted, nor is a token that has no other.
Tensor load_balancing_loss(const Tensor& logits, const Tensor& experts,
                           RouterScores scores = RouterScores::softmax);

}  // namespace backreel
