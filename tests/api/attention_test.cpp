#include <backreel/backreel.h>
#include <backreel/reference.h>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: attention [cpu]") {
  const br::Tensor v = br::tensor(Values{2, 4, 8}, {1, 3, 1, 1});
  const br::Tensor q = br::zeros_like(v);
  const br::AttentionOptions packed{
      .causal = true, .scale = 0.5, .window = 2, .cu_seqlens = br::tensor({0, 1, 3})};
  CHECK(values(br::attention(q, v, v, packed)) == Values{2, 4, 6});
  CHECK(values(br::attention(q, v, v, {.kv_lengths = br::tensor({2})})) == Values{3, 3, 3});

  CHECK(values(br::reference::attention(q, v, v, packed)) == Values{2, 4, 6});
  const br::reference::AttentionGrads grads =
      br::reference::attention_backward(br::ones_like(v), q, v, v, packed);
  CHECK((values(grads.dq) == Values{0, 0, 2} && values(grads.dk) == Values{0, 0, 0}));
  CHECK(values(grads.dv) == Values{1, 1.5, 0.5});
}

}  // namespace
