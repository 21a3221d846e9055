// What `nearest_with_distances` adds to `nearest`. The other tests of `nearest` check its values too.
#include "tests/ops/nearest/nearest_testing.h"

namespace backreel::testing {
namespace {

Tensor distances_between(const Tensor& x, const Tensor& y) {
  return nearest_with_distances(x, y).squared_distances;
}

DEVICE_TEST("nearest_with_distances: a worked example, by either kernel") {
  const Tensor x = leaf(floats({0, 0, 1, 3, 9, 9}, {3, 2}, device));
  const Tensor y = floats({1, 2, 50, 50, 6, 5}, {3, 2}, device);
  const Nearest expected{.squared_distances = floats({5, 1, 25}, {3}, device),
                         .indices = integers({0, 0, 2}, device)};
  for (const bool direct : {false, true}) expect_both_forms_give(expected, x, y, {}, {}, {.direct = direct});

  const Nearest found = nearest_with_distances(x, y);
  CHECK_FALSE(found.indices.requires_grad());
  sum(found.squared_distances).backward();
  expect_values(x.grad(), {-2, -4, 0, 2, 6, 8});
}

DEVICE_TEST("nearest_with_distances: the f64 sum is rounded once, and no narrower than f32") {
  const auto squared_length = [&](const std::vector<double>& point, DType dtype) {
    const Tensor y = floats(point, {1, std::ssize(point)}, device, dtype);
    return distances_between(zeros_like(y), y);
  };
  with_each_kernel(device, [&] {
    // A sum in f32 would lose each 1.
    expect_same_bits(squared_length({4096, 1, 1}, f32), floats({0x1p24 + 2}, {1}, device));
    expect_same_bits(squared_length({4096, 1}, f64), floats({0x1p24 + 1}, {1}, device, f64));
    expect_same_bits(squared_length({300}, f16), floats({90000}, {1}, device));
    expect_same_bits(squared_length({256, 1}, bf16), floats({65537}, {1}, device));
    expect_values(squared_length({1e30}, f32), {kInf});
    expect_values(squared_length({0x1p-70}, f32), {0x1p-140});
    expect_values(squared_length({kNan}, f32), {kNan});
  });
}

DEVICE_TEST("nearest_with_distances: gradients equal the reference for any shapes, strides and dtypes") {
  for_each_seed(40, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t features = any_of(std::array{0, 1, 1, 3, 40});
    const auto points = [&](int64_t rows) {
      const bool flat = features == 1 && any_bool();
      return leaf(any_layout(normal(flat ? Shape{rows} : Shape{rows, features}, device, dtype)));
    };
    const Tensor x = points(any_of(std::array{0, 1, 7, 150}));
    const Tensor y = points(any_between(3, 50));
    const int64_t groups = any_between(1, 3);
    const Tensor batch_x = even_ids(x.size(0), groups, device);
    const Tensor batch_y = even_ids(y.size(0), groups, device);

    const Tensor distances = nearest_with_distances(x, y, batch_x, batch_y).squared_distances;
    const Tensor ddistances = any_layout(normal(distances.shape(), device, distances.dtype()));
    distances.backward(ddistances);
    const reference::NearestGrads expected = reference::nearest_backward(ddistances, x, y, batch_x, batch_y);
    expect_rounded(x.grad(), expected.dx);
    expect_rounded(y.grad(), expected.dy);
  });
}

DEVICE_TEST("nearest_with_distances: gradients match finite differences") {
  const auto distances = [](const Tensors& in) { return distances_between(in[0], in[1]); };
  const Tensor x = normal({9, 3}, device);
  const Tensor y = normal({4, 3}, device);
  expect_right_gradients(distances, {x, y});
  expect_right_gradients(distances, {leaf(x), y});
  expect_right_gradients(distances, {x, leaf(y)});
  expect_right_gradients(distances, {x.select(1, 0), y.select(1, 0)});
}

DEVICE_TEST("nearest_with_distances: a 16-bit point can collect its gradient in f32") {
  Tensor y = leaf(floats({1}, {1}, device, bf16));
  y.set_grad_dtype(f32);
  // Neither the difference, 257, nor the gradient is a bf16.
  sum(distances_between(floats({-256}, {1}, device, bf16), y)).backward();
  expect_same_bits(y.grad(), floats({514}, {1}, device));
}

DEVICE_TEST("nearest_with_distances: no queries and no points give empty gradients") {
  const Tensor x = leaf(normal({0, 3}, device));
  const Tensor y = leaf(normal({0, 3}, device));
  sum(distances_between(x, y)).backward();
  CHECK(x.grad().shape() == x.shape());
  CHECK(y.grad().shape() == y.shape());
}

DEVICE_TEST("nearest_with_distances: errors name it, and backward after bad ids stays in bounds") {
  const Tensor x = leaf(floats({0, 1, 2}, {3}, device));
  const Tensor y = leaf(floats({0, 2}, {2}, device));
  EXPECT_ERROR(nearest_with_distances(x, y.to(f16)), "nearest_with_distances: x and y must have one dtype");
  const auto backward_with_missing_id = [&] {
    const Nearest found = nearest_with_distances(x, y, integers({0, 1, 2}, device), integers({0, 2}, device));
    sum(found.squared_distances).backward();
  };
  with_each_kernel(device, [&] {
    EXPECT_FAULT(backward_with_missing_id(), "nearest_with_distances: every id in batch_x needs a row in y");
    expect_values(distances_between(x, y), {0, 1, 0});
  });
}

}  // namespace
}  // namespace backreel::testing
