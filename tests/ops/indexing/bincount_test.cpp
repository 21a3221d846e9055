#include "tests/ops/reference/like_reference.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("bincount: worked by hand") {
  const Tensor x = integers({3, 0, 3, 1}, device);
  for (const DType dtype : kIntegers) {
    expect_same_bits(bincount(x.to(dtype), 5), integers({1, 1, 0, 2, 0}, device));
  }
  expect_values(bincount(x, 4, floats({0.5, 1, 2, -4}, {4}, device)), {1, -4, 0, 2.5});
  expect_same_bits(bincount(x, 4, full({4}, 200, {.dtype = u8, .device = device})),
                   integers({200, 200, 0, 400}, device));
  expect_values(bincount(x.slice(0, 0, 0), 2), {0, 0});
  CHECK(bincount(x.slice(0, 0, 0), 0).shape() == Shape{0});
}

DEVICE_TEST("bincount: any shapes, layouts and weights") {
  for_each_seed(30, [&] {
    const int64_t length = any_of(std::array{1, 7, 600});
    const Tensor x = any_index_form(randint(0, length, any_shape(0, 3, 0, 12)), device);
    expect_exact(bincount(x, length).to(f64), reference::bincount(x, length));
    const Tensor weights = any_layout(normal(x.shape(), device, any_of(kFloats)));
    expect_like_reference([&](const Tensor& in) { return bincount(x, length, in); }, weights,
                          reference::bincount(x, length, weights),
                          [&](const Tensor& dy) { return reference::bincount_backward(dy, x); });
  });
}

DEVICE_TEST("bincount: small weights still count beside a large one") {
  const Tensor weights = cat({floats({0x1p24}, {1}, device), ones({1000}, {.device = device})});
  expect_values(bincount(zeros({1001}, {.dtype = i32}), 1, weights), {0x1p24 + 1000});
}

DEVICE_TEST("bincount: bad arguments are refused") {
  const Tensor x = integers({0, 3, -1}, device);
  EXPECT_FAULT(bincount(x.slice(0, 0, 2), 3),
               "bincount: indices must be from 0 to 2, but the one at position 1 is 3");
  EXPECT_FAULT(bincount(x, 4), "the one at position 2 is -1");
  EXPECT_ERROR(bincount(x, 0), "bincount: there is nothing to index");
  EXPECT_ERROR(bincount(x, -1), "bincount: length must be 0 or more, but is -1");
  EXPECT_ERROR(bincount(x.to(f32), 4), "bincount: x must hold integers");
  EXPECT_ERROR(bincount(x, 4, normal({2}, device)), "bincount: weights must have the shape of x");
}

}  // namespace
}  // namespace backreel::testing
