#include <algorithm>
#include <numeric>
#include <span>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Checks each reduction against a loop over the lines along `axis`.
void expect_like_loops(const Tensor& x, int axis) {
  INFO(x.dtype(), x.shape(), " along ", axis);
  const int64_t length = x.size(axis);
  const std::vector<double> values = x.unsqueeze(-1).transpose(axis, -1).to_vector<double>();
  std::vector<double> sums;
  std::vector<double> largest;
  std::vector<double> largest_at;
  std::vector<double> smallest_at;
  for (size_t first = 0; first < values.size(); first += length) {
    const std::span line(&values[first], length);
    sums.push_back(static_cast<double>(std::accumulate(line.begin(), line.end(), 0.0L)));
    largest.push_back(std::ranges::max(line));
    largest_at.push_back(static_cast<double>(std::ranges::max_element(line) - line.begin()));
    smallest_at.push_back(static_cast<double>(std::ranges::min_element(line) - line.begin()));
  }
  expect_values(max(x, axis).values, largest);
  expect_values(argmax(x, axis), largest_at);
  expect_values(min(x, axis).indices, smallest_at);
  if (!is_floating_point(x.dtype())) return expect_values(sum(x, axis), sums);
  expect_rounded(sum(x, axis).reshape({-1}), tensor(sums));
  expect_rounded(mean(x, axis).reshape({-1}), tensor(sums) / static_cast<double>(length));
}

template <class Dim>
concept NamesAnAxis = requires(Tensor x, Dim dim) { sum(x, dim); };
static_assert(NamesAnAxis<int64_t> && NamesAnAxis<size_t> && !NamesAnAxis<bool>);

DEVICE_TEST("reductions: any shapes, strides and dtypes") {
  for_each_seed(120, [&] {
    Shape shape = any_shape(1, 3, 1, any_bool() ? 3 : 40);
    const auto axis = static_cast<int>(any_between(0, std::ssize(shape) - 1));
    shape[axis] = any_between(1, any_of(std::array{4, 70, 600}));
    const DType dtype = any_bool() ? any_of(kFloats) : any_of(kIntegers);
    expect_like_loops(any_layout((normal(shape, device) * 4).to(dtype)), axis);
  });
}

DEVICE_TEST("reductions: long axes and many outputs") {
  for (const Shape& shape : {Shape{70000, 3}, Shape{3, 70000}, Shape{2000, 70}}) {
    const Tensor x = normal(shape, device, bf16);
    expect_like_loops(x, 0);
    expect_like_loops(x, 1);
  }
}

DEVICE_TEST("reductions: over all elements, and with keepdim") {
  const Tensor x = floats({1, 7, 7, -3, 0, 6}, {2, 3}, device);
  expect_same_bits(sum(x), scalar(18));
  expect_values(stack({mean(x), max(x), min(x)}), {3, 7, -3});
  expect_values(stack({argmax(x), argmin(x), argmax(x.transpose(0, 1)), sum(x > 0)}), {1, 3, 2, 4});
  CHECK(sum(x, -1, true).shape() == Shape{2, 1});
  CHECK(max(x, 0, true).indices.shape() == Shape{1, 3});
  CHECK(argmin(x, 0).shape() == Shape{3});
}

DEVICE_TEST("reductions: long sums lose nothing, and repeat their bits") {
  expect_values(sum(ones({70000}, {.dtype = bf16, .device = device})), {70144});
  expect_values(mean(full({1000}, 60000, {.dtype = f16, .device = device})), {60000});
  expect_values(sum(full({1000}, 255, {.dtype = u8, .device = device})), {255000});
  const Tensor x = normal({300000}, device, f64);
  expect_same_bits(sum(x), sum(x));
}

DEVICE_TEST("reductions: empty tensors and NaN") {
  const Tensor none = normal({2, 0}, device);
  expect_values(sum(none, 1), {0, 0});
  expect_values(sum(none, 0), {});
  expect_values(mean(none), {kNan});
  EXPECT_ERROR(max(none, 1), "max: there must be an element to choose, but the input is f32[2,0]");
  EXPECT_ERROR(mean(integers({1}, device)), "mean: the input must be f16, bf16, f32 or f64");

  const Tensor x = floats({-kInf, kNan, kInf, kNan}, {4}, device);
  expect_values(stack({max(x), min(x)}), {kNan, kNan});
  expect_values(stack({argmax(x), argmin(x), argmax(x.slice(0, 0, 1))}), {1, 1, 0});
}

DEVICE_TEST("reductions: gradients") {
  const std::vector<Function> functions{[](const Tensors& in) { return sum(in[0]); },
                                        [](const Tensors& in) { return mean(in[0]); },
                                        [](const Tensors& in) { return sum(in[0], 1, true); },
                                        [](const Tensors& in) { return mean(in[0], 0); },
                                        [](const Tensors& in) { return max(in[0]); },
                                        [](const Tensors& in) { return min(in[0]); },
                                        [](const Tensors& in) { return max(in[0], 1).values; },
                                        [](const Tensors& in) { return min(in[0], -1, true).values; }};
  for (const Function& function : functions) {
    for (const DType dtype : {f16, f64}) {
      expect_right_gradients(function, {any_layout(normal({2, 3, 4}, device, dtype))});
    }
  }
  const Tensor tied = leaf(floats({5, 1, 5}, {3}, device));
  (max(tied) + (10 * max(tied, 0).values)).backward();
  expect_values(tied.grad(), {10.5, 0, 0.5});
}

}  // namespace
}  // namespace backreel::testing
