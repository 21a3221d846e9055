#pragma once

#include <backreel/router.h>
#include <backreel/tensor.h>

#include <cstdint>

namespace backreel::reference {

/// As backreel::route. Biased scores are compared in f64, so two that lie within a rounding of each other
/// may come in the other order.
Route route(const Tensor& logits, std::int64_t choices, const RouteOptions& options = {});

/// The gradient of the logits, where `dweights` is that of the weights of these `experts`.
Tensor route_backward(const Tensor& dweights, const Tensor& logits, const Tensor& experts,
                      const RouteOptions& options = {});

/// As backreel::load_balancing_loss.
Tensor load_balancing_loss(const Tensor& logits, const Tensor& experts,
                           RouterScores scores = RouterScores::softmax);

/// The gradient of the logits, where `dloss` is that of load_balancing_loss().
Tensor load_balancing_loss_backward(const Tensor& dloss, const Tensor& logits, const Tensor& experts,
                                    RouterScores scores = RouterScores::softmax);

}  // namespace backreel::reference
