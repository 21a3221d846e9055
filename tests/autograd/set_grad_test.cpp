#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("set_grad: the leaf gets a copy, which backward adds to and an optimizer uses") {
  Tensor w = leaf(floats({1, 2}, {2}, device));
  const Tensor given = floats({10}, {1}, device);
  w.set_grad(given.expand({2}));
  sum(w).backward();
  expect_values(w.grad(), {11, 11});
  w.grad().zero_();
  expect_values(given, {10});

  w.set_grad(w * 3);
  CHECK_FALSE(w.grad().requires_grad());
  SGD({w}, {.lr = 1}).step();
  expect_values(w, {-2, -4});
}

DEVICE_TEST("set_grad: it is kept in the gradient's dtype") {
  Tensor w = leaf(floats({1}, {1}, device, bf16));
  w.set_grad_dtype(f32);
  w.set_grad(w);
  expect_same_bits(w.grad(), floats({1}, {1}, device));
  w.set_grad(floats({1.001}, {1}, device));
  expect_same_bits(w.grad(), floats({1.001}, {1}, device));
}

DEVICE_TEST("set_grad: a captured step sets it at each call") {
  Tensor w = leaf(floats({0}, {1}, device));
  SGD optimizer({w}, {.lr = 1});
  const Function step = capture(device, Function([&](const Tensors& in) {
                                  w.set_grad(in[0]);
                                  optimizer.step();
                                  return w.detach();
                                }));
  expect_values(step({floats({1}, {1}, device)}), {-1});
  expect_values(step({floats({4}, {1}, device)}), {-5});
  expect_values(w.grad(), {4});
}

DEVICE_TEST("set_grad: what does not fit is refused, and the gradient stays") {
  Tensor w = leaf(floats({1, 2}, {2}, device));
  sum(w).backward();
  EXPECT_ERROR(w.set_grad(floats({1}, {1}, device)), "set_grad: the gradient must be f32[2], but is f32[1]");
  EXPECT_ERROR(w.set_grad(w.to(f64)), "set_grad: the gradient must be f32[2], but is f64[2]");
  EXPECT_ERROR(w.set_grad({}), "set_grad: the gradient is undefined; to drop one, call clear_grad()");
  EXPECT_ERROR((w * 2).set_grad(w), "set_grad: the tensor must be a leaf");
  expect_values(w.grad(), {1, 1});
}

}  // namespace
}  // namespace backreel::testing
