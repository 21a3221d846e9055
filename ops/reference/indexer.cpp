#include <backreel/reference.h>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

// Returns the shape of the scores.
Shape check_shapes(const Checks& check, const Tensor& q, const Tensor& k, const Tensor& weights) {
  check.rank("q", q, 4, "[B, T, H, D]");
  check.rank("k", k, 3, "[B, S, D]");
  check.rank("weights", weights, 3, "[B, T, H]");
  check.that(k.shape() == Shape{q.size(0), k.size(1), q.size(3)} &&
                 weights.shape() == Shape{q.size(0), q.size(1), q.size(2)},
             "q, k and weights must be [B, T, H, D], [B, S, D] and [B, T, H], but are ", about(q), ", ",
             about(k), " and ", about(weights));
  return {q.size(0), q.size(1), k.size(1), 1};
}

// A row is a query of any batch row.
struct Inputs {
  Inputs(const Tensor& queries, const Tensor& keys, const Tensor& head_weights)
      : q(queries), k(keys), weights(head_weights) {}

  int64_t rows() const { return weights.matrix().rows(); }

  // Of q, or of its gradient.
  auto heads_of(const HostMatrix& x, int64_t row) const {
    const int64_t heads = q.tensor().size(2);
    return x.matrix().middleRows(row * heads, heads);
  }

  // Of k, or of its gradient.
  auto keys_of(const HostMatrix& x, int64_t row) const {
    const int64_t keys = k.tensor().size(1);
    return x.matrix().middleRows(row / q.tensor().size(1) * keys, keys);
  }

  // relu(q k^T), as [H, S]. NaN stays NaN.
  Matrix activations(int64_t row) const {
    const Matrix dots = heads_of(q, row) * keys_of(k, row).transpose();
    return (dots.array() <= 0).select(0, dots);
  }

  HostMatrix q, k, weights;
};

}  // namespace

Tensor indexer_scores(const Tensor& q, const Tensor& k, const Tensor& weights) {
  const Shape shape = check_shapes(Checks("reference::indexer_scores"), q, k, weights);
  const Inputs in(q, k, weights);
  const HostMatrix scores = HostMatrix::zeros({shape[0], shape[1], shape[2]});
  for (int64_t row = 0; row < in.rows(); ++row) {
    scores.matrix().row(row) = in.weights.matrix().row(row) * in.activations(row);
  }
  return scores.tensor().unsqueeze(3);
}

IndexerGrads indexer_scores_backward(const Tensor& dscores, const Tensor& q, const Tensor& k,
                                     const Tensor& weights) {
  constexpr Checks check("reference::indexer_scores_backward");
  const Shape shape = check_shapes(check, q, k, weights);
  check.that(dscores.defined() && dscores.shape() == shape, "dscores must be ", shape, ", but is ",
             about(dscores));
  const Inputs in(q, k, weights);
  const HostMatrix grads(dscores.detach().squeeze(3));
  const HostMatrix dq = HostMatrix::zeros(q.shape());
  const HostMatrix dk = HostMatrix::zeros(k.shape());
  const HostMatrix dweights = HostMatrix::zeros(weights.shape());
  for (int64_t row = 0; row < in.rows(); ++row) {
    const Matrix activations = in.activations(row);
    const Matrix dactivations = in.weights.matrix().row(row).transpose() * grads.matrix().row(row);
    const Matrix ddots = (activations.array() == 0).select(0, dactivations);
    dweights.matrix().row(row) = grads.matrix().row(row) * activations.transpose();
    in.heads_of(dq, row) = ddots * in.keys_of(in.k, row);
    in.keys_of(dk, row) += ddots.transpose() * in.heads_of(in.q, row);
  }
  return {.dq = dq.tensor(), .dk = dk.tensor(), .dweights = dweights.tensor()};
}

Tensor indexer_topk(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& starts,
                    const Tensor& ends, int64_t count) {
  return reference::topk_selector(reference::indexer_scores(q, k, weights), starts, ends, count);
}

}  // namespace backreel::reference
