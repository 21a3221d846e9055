#pragma once

#include "tests/support/testing.h"

namespace backreel::testing {

// The op's result and its gradient for a random dy are within a rounding of the reference's.
inline void expect_like_reference(const std::function<Tensor(const Tensor&)>& op, const Tensor& x,
                                  const Tensor& expected,
                                  const std::function<Tensor(const Tensor& dy)>& expected_gradient,
                                  Where where = Where::current()) {
  const Tensor tracked = x.detach().set_requires_grad();
  const Tensor y = op(tracked);
  CHECK(y.dtype() == x.dtype());
  expect_rounded(y, expected, where);
  const Tensor dy = any_layout(normal(y.shape(), y.device(), y.dtype()));
  y.backward(dy);
  expect_rounded(tracked.grad(), expected_gradient(dy), where);
}

}  // namespace backreel::testing
