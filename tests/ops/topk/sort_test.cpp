#include <algorithm>

#include "tests/ops/reference/like_reference.h"

namespace backreel::testing {
namespace {

void expect_sorted(const Tensor& x, const SortOptions& options) {
  INFO(x.shape(), " of ", x.dtype(), " along ", options.dim, ", descending ", options.descending);
  const Sorted actual = sort(x, options);
  const Sorted expected = reference::sort(x, options);
  expect_same_bits(actual.indices, expected.indices);
  expect_exact(actual.values.to(f64), expected.values);
  CHECK(actual.values.dtype() == x.dtype());
}

DEVICE_TEST("sort: NaN is largest, zeros are equal, and ties keep their order both ways") {
  for (const DType dtype : kFloats) {
    const Tensor x = floats({kNan, 0.0, -kInf, -0.0, -kNan, kInf, 0.0, -1}, {8}, device, dtype);
    expect_values(argsort(x), {2, 7, 1, 3, 6, 5, 0, 4});
    expect_values(argsort(x, {.descending = true}), {0, 4, 5, 1, 3, 6, 7, 2});
    expect_values(sort(x).values, {-kInf, -1, 0, 0, 0, kInf, kNan, kNan});
  }
}

DEVICE_TEST("sort: integers are exact to the ends of i64") {
  const Tensor x = integers({INT64_MAX, -1, INT64_MIN, INT64_MAX - 1, 0, INT64_MIN + 1}, device);
  expect_values(argsort(x), {2, 5, 1, 4, 3, 0});
  expect_values(argsort(x, {.descending = true}), {0, 3, 4, 1, 5, 2});
  const std::vector<int64_t> many = any_bits({500}, i64).to_vector<int64_t>();
  std::vector<int64_t> expected = many;
  std::ranges::sort(expected);
  CHECK(sort(integers(many, device)).values.to_vector<int64_t>() == expected);
}

DEVICE_TEST("sort: any axis and layout, with its gradient") {
  for_each_seed(40, [&] {
    const Tensor x = any_layout(normal(any_shape(1, 3, 0, 6), device, any_of(kFloats)));
    const SortOptions options{.dim = static_cast<int>(any_between(-x.dim(), x.dim() - 1)),
                              .descending = any_bool()};
    expect_same_bits(argsort(x, options), reference::sort(x, options).indices);
    expect_like_reference([&](const Tensor& in) { return sort(in, options).values; }, x,
                          reference::sort(x, options).values,
                          [&](const Tensor& dy) { return reference::sort_backward(dy, x, options); });
  });
}

// The CPU's radix sort starts at as many elements as a key has bits, and the GPU's past 4096.
DEVICE_TEST("sort: any bits, and many ties, in each kernel") {
  for (const DType dtype : {u8, i8, i16, i32, f16, bf16, f32, f64}) {
    for (const Shape& shape :
         {Shape{3, 1}, Shape{3, 7}, Shape{2, 31}, Shape{5, 64}, Shape{4097}, Shape{2, 4100}}) {
      expect_sorted(any_bits(shape, dtype).to(device), {.descending = any_bool()});
      expect_sorted(randint(0, 3, shape, {.device = device}).to(dtype), {.descending = any_bool()});
    }
  }
}

// A radix sort skips the digits that all keys share.
DEVICE_TEST("sort: one element that differs from all the others finds its place") {
  for (const DType dtype : {i32, f32}) {
    const Tensor x = (arange(100, {.device = device}) == 40).to(dtype);
    for (const bool descending : {false, true}) expect_sorted(x, {.descending = descending});
  }
}

DEVICE_TEST("sort: a million elements [slow]") {
  expect_sorted(normal({1 << 20}, device), {});
  expect_sorted(normal({4096, 257}, device, bf16), {.dim = 0, .descending = true});
  expect_sorted(randint(-1000, 1000, {300, 3001}, {.device = device}), {});
}

DEVICE_TEST("sort: bad arguments are refused, and checkpointing sees a changed order") {
  const Tensor x = leaf(normal({4}, device));
  EXPECT_ERROR(sort(x, {.dim = 1}), "sort: dim must be from -1 to 0");
  EXPECT_ERROR(argsort(x > 0), "argsort: x must be");
  SortOptions options;
  const Tensor y = sum(checkpoint([&](const Tensors& in) { return sort(in[0], options).values; }, {x}));
  options.descending = true;
  EXPECT_ERROR(y.backward(), "gives them other arguments");
}

}  // namespace
}  // namespace backreel::testing
