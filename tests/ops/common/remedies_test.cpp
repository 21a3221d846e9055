#include "tests/support/testing.h"

// A newcomer's usual mistakes, each of which must say how to go on.
namespace backreel::testing {
namespace {

DEVICE_TEST("mistakes: the message names the remedy") {
  const Tensor x = normal({4, 3}, device);
  const Tensor sizes = integers({1, 3}, device);
  EXPECT_ERROR(leaf(x).grad() * 2, "is undefined (as grad() is before backward");
  EXPECT_ERROR(x * (x > 0), "; convert one with to()");
  EXPECT_ERROR(cat({x, Tensor{}}), "cat: tensors[1] is undefined");
  EXPECT_ERROR(cat({x, x, x.to(f64)}), "and tensors[2] is f64[4,3]");
  EXPECT_ERROR(embedding(x, sizes), "the order is (ids, table)");
  EXPECT_ERROR(gmm(x, normal({2, 5, 3}, device), sizes), "it would fit with {.trans_b = true}");
  EXPECT_ERROR(gmm(x, normal({2, 3, 5}, device), sizes, {.trans_b = true}), "it would fit without trans_b");
  CHECK(error_from([&] { gmm(x, normal({2, 5, 5}, device), sizes); }).find("would fit") == std::string::npos);
  EXPECT_ERROR(token_mix(x.unsqueeze(0), normal({1, 1, 3}, device)), "mu must be [3] for x f32[1,4,3]");
}

DEVICE_TEST("mistakes: a stream's first cache can be detached, and maximum takes a number") {
  CHECK_FALSE(Tensor{}.detach().defined());
  const Tensor x = leaf(floats({-1, 0, 2}, {3}, device));
  expect_values(minimum(x, 0), {-1, 0, 0});
  const Tensor y = maximum(x, 0);
  expect_values(y, {0, 0, 2});
  sum(y).backward();
  expect_values(x.grad(), {0, 0.5, 1});
  EXPECT_ERROR(maximum(integers({1}, device), 0.5), "maximum: i64 cannot hold 0.5");
}

}  // namespace
}  // namespace backreel::testing
