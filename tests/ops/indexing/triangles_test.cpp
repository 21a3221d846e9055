#include "tests/ops/reference/like_reference.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("tril and triu: worked by hand") {
  const Tensor x = floats({1, kNan, kInf, 4, 5, kNan}, {2, 3}, device);
  expect_values(tril(x), {1, 0, 0, 4, 5, 0});
  expect_values(tril(x, -1), {0, 0, 0, 4, 0, 0});
  expect_values(triu(x, 2), {0, 0, kInf, 0, 0, 0});
  expect_same_bits(tril(x, INT64_MAX), x);
  expect_same_bits(triu(x, INT64_MIN), x);
  expect_same_bits(triu(x, INT64_MAX), zeros_like(x));
  for (const DType dtype : kDTypes) {
    expect_values(triu(ones({2, 2}, {.dtype = dtype, .device = device})), {1, 1, 0, 1});
  }
  CHECK(tril(zeros({0, 1 << 20, 1 << 20}, {.device = device})).shape() == Shape{0, 1 << 20, 1 << 20});
  EXPECT_ERROR(tril(x.select(0, 0)), "tril: the input must be [..., rows, columns], but is f32[3]");
}

DEVICE_TEST("tril and triu: any batches, layouts and diagonals") {
  for_each_seed(40, [&] {
    const Tensor x = any_layout(normal(any_shape(2, 4, 0, 5), device, any_of(kFloats)));
    const int64_t diagonal = any_between(-6, 6);
    const bool lower = any_bool();
    const auto expected = [&](const Tensor& in) {
      return lower ? reference::tril(in, diagonal) : reference::triu(in, diagonal);
    };
    expect_like_reference([&](const Tensor& in) { return lower ? tril(in, diagonal) : triu(in, diagonal); },
                          x, expected(x), expected);
  });
}

}  // namespace
}  // namespace backreel::testing
