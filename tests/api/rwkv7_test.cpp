#include <backreel/backreel.h>
#include <backreel/reference.h>

#include "tests/api/as_a_user.h"

namespace {

// With r = k = 1 and w = a = b = 0, the state is a running sum of v.
TEST_CASE("API: rwkv7 [cpu]") {
  const br::Tensor v = br::tensor(Values{2, 4, 8}, {1, 3, 1, 1}).to(br::f32);
  const br::Tensor one = br::ones_like(v);
  const br::Tensor zero = br::zeros_like(v);
  const br::Rwkv7Options packed{
      .cu_seqlens = br::tensor({0, 1, 3}), .state = br::ones({2, 1, 1, 1}), .scale = 2};
  CHECK(values(br::rwkv7(one, zero, one, v, zero, zero).y) == Values{2, 6, 14});
  for (const br::Rwkv7& out : {br::rwkv7(one, zero, one, v, zero, zero, packed),
                               br::reference::rwkv7(one, zero, one, v, zero, zero, packed)}) {
    CHECK((values(out.y) == Values{6, 10, 26} && values(out.state) == Values{3, 13}));
  }

  const br::reference::Rwkv7Grads grads =
      br::reference::rwkv7_backward(one, {}, one, zero, one, v, zero, zero, packed);
  CHECK((values(grads.dr) == Values{6, 10, 26} && values(grads.dw) == Values{2, 4, 10}));
  CHECK((values(grads.dk) == Values{4, 16, 16} && values(grads.dv) == Values{2, 4, 2}));
  CHECK((values(grads.da) == Values{0, 0, 0} && values(grads.db) == Values{0, 0, 0}));
  CHECK(values(grads.dstate) == Values{2, 4});
}

}  // namespace
