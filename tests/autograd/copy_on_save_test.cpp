#include <backreel/blob.h>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// The same memory, in which the tape counts no writes.
Tensor alias_of(const Tensor& x) {
  return from_blob(x.raw_data(), x.dtype(), x.shape(), {.device = x.device(), .strides = x.strides()});
}

DEVICE_TEST("copy_on_save: a later write changes no gradient, in any layout") {
  const Tensor shared = empty({6, 6}, {.device = device});
  copy_on_save(shared);
  for (const Tensor& view :
       {shared, shared.transpose(0, 1), shared.select(1, 2), shared.select(0, 1).expand({3, 6})}) {
    alias_of(shared).copy_(randn({6, 6}));
    const Tensor expected = view.clone();
    const Tensor w = ones(view.shape(), {.device = device, .requires_grad = true});
    const Tensor loss = sum(w * view);
    alias_of(shared).zero_();
    loss.backward();
    assert_equal(w.grad(), expected);
  }
}

DEVICE_TEST("copy_on_save: values that lie in the keys share their copy") {
  const Tensor q = randn({1, 2, 2, 8}, {.device = device, .requires_grad = true});
  const Tensor k = randn({1, 4096, 1, 8}, {.device = device});
  const auto attend = [&] { return sum(attention(q, k, k.slice(3, 0, 6))); };
  attend().backward();
  const Tensor expected = q.grad() * 2;
  copy_on_save(k);
  const size_t before = memory_stats(device).live_bytes;
  const Tensor loss = attend();
  CHECK(memory_stats(device).live_bytes - before < 4096 * 8 * 5);
  alias_of(k).zero_();
  loss.backward();
  assert_equal(q.grad(), expected);
}

DEVICE_TEST("copy_on_save: backward throws if what was saved earlier has changed, to its last byte") {
  for (const int64_t changed : {-1, 0, 5000, 9000}) {
    const Tensor mask = ones({9001}, {.dtype = boolean, .device = device});
    const Tensor x = ones({9001}, {.device = device, .requires_grad = true});
    const Tensor loss = sum(where(mask, x, 0));
    copy_on_save(mask);
    if (changed < 0) {
      loss.backward();
      assert_equal(x.grad(), x.detach());
      continue;
    }
    alias_of(mask).select(0, changed).zero_();
    CHECK_THROWS_WITH(loss.backward(), doctest::Contains("modified in place"));
  }
}

}  // namespace
}  // namespace backreel::testing
