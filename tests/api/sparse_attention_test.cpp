#include <backreel/backreel.h>
#include <backreel/reference.h>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: the indexer [cpu]") {
  const br::Tensor q = br::tensor(Values{1, -1}, {1, 1, 2, 1});
  const br::Tensor k = br::tensor(Values{2, -4, 1}, {1, 3, 1});
  const br::Tensor weights = br::tensor(Values{3, 5}, {1, 1, 2});
  CHECK(values(br::indexer_scores(q, k, weights)) == Values{6, 20, 3});
  CHECK(values(br::indexer_topk(q, k, weights, {}, {}, 1)) == Values{1});
  const br::Tensor starts = br::tensor({2}, {1, 1});
  const br::Tensor ends = br::tensor({3}, {1, 1});
  CHECK(values(br::indexer_topk(q, k, weights, starts, ends, 2)) == Values{2, -1});

  const br::Tensor scores = br::reference::indexer_scores(q, k, weights);
  CHECK(values(scores) == Values{6, 20, 3});
  CHECK(values(br::reference::indexer_topk(q, k, weights, starts, ends, 2)) == Values{2, -1});
  const br::reference::IndexerGrads grads =
      br::reference::indexer_scores_backward(br::ones_like(scores), q, k, weights);
  CHECK((values(grads.dq) == Values{9, -20} && values(grads.dk) == Values{3, -5, 3}));
  CHECK(values(grads.dweights) == Values{3, 4});
}

TEST_CASE("API: sparse_attention [cpu]") {
  const br::Tensor v = br::tensor(Values{2, 4, 8}, {1, 3, 1, 1});
  const br::Tensor q = br::zeros({1, 2, 1, 1}, v.options());
  const br::Tensor indices = br::tensor({-1, 0, 2, 1}, {1, 2, 1, 2});
  const br::SparseAttentionOptions options{.scale = 0.5};
  CHECK(values(br::sparse_attention(q, v, v, indices)) == Values{2, 6});
  CHECK(values(br::sparse_attention(q, v, v, indices, options)) == Values{2, 6});

  CHECK(values(br::reference::sparse_attention(q, v, v, indices, options)) == Values{2, 6});
  const br::reference::AttentionGrads grads =
      br::reference::sparse_attention_backward(br::ones_like(q), q, v, v, indices, options);
  CHECK((values(grads.dq) == Values{0, 2} && values(grads.dk) == Values{0, 0, 0}));
  CHECK(values(grads.dv) == Values{1, 0.5, 0.5});
}

}  // namespace
