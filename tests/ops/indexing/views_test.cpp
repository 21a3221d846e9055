#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Tensor counting(const Shape& shape, int64_t count, Device device) {
  return arange(count, {.dtype = f32, .device = device}).reshape(shape);
}

DEVICE_TEST("views: share their elements") {
  const Tensor x = counting({2, 3}, 6, device);
  for (const Tensor& view :
       {x.reshape({3, -1}), x.transpose(0, -1), x.slice(1, 0, 2), x.select(0, 0), x.expand({4, 2, 3}),
        x.unsqueeze(1).squeeze(), x.detach(), x.contiguous(), x.to(f32), x.to(device)}) {
    CHECK(view.raw_data() == x.raw_data());
  }
  CHECK(x.clone().raw_data() != x.raw_data());
}

DEVICE_TEST("views: pick the right elements") {
  const Tensor x = counting({2, 3}, 6, device);
  expect_values(x.transpose(0, 1).reshape({6}), {0, 3, 1, 4, 2, 5});
  expect_values(x.slice(-1, -2, 100), {1, 2, 4, 5});
  expect_values(x.slice(1, 2, 1), {});
  expect_values(x.select(1, -1), {2, 5});
  expect_values(x.slice(1, 1, 2).expand({-1, 2}), {1, 1, 4, 4});
  expect_exact(counting({2, 2, 3}, 12, device).permute({2, 0, 1}),
               tensor<float>({0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11}, {3, 2, 2}));
  CHECK(x.unsqueeze(-1).shape() == Shape{2, 3, 1});
  CHECK(x.reshape({1, 6, 1}).squeeze(0).shape() == Shape{6, 1});
  CHECK(x.squeeze(0).shape() == Shape{2, 3});
}

DEVICE_TEST("reshape: keeps the row-major order of any layout") {
  for_each_seed(100, [&] {
    const Tensor x = any_layout(normal(any_shape(0, 4, 1, 4), device));
    Shape shape;
    int64_t left = x.numel();
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size = any_between(1, 6);
      if (left % size != 0) continue;
      shape.push_back(size);
      left /= size;
    }
    shape.push_back(left);
    expect_values(x.reshape(shape), x.to_vector<double>());
  });
}

DEVICE_TEST("cat and stack: join in order") {
  const Tensor x = counting({2, 2}, 4, device);
  expect_exact(cat({x, x.slice(1, 0, 0), x.slice(1, 1, 2)}, -1), tensor<float>({0, 1, 1, 2, 3, 3}, {2, 3}));
  expect_exact(stack({x, x.transpose(0, 1)}), tensor<float>({0, 1, 2, 3, 0, 2, 1, 3}, {2, 2, 2}));
  expect_values(stack({x, x + 4}, -1), {0, 4, 1, 5, 2, 6, 3, 7});
}

DEVICE_TEST("views, cat and stack: gradients") {
  const std::vector<Function> functions{
      [](const Tensors& in) { return in[0].permute({2, 0, 1}).reshape({4, -1}); },
      [](const Tensors& in) { return in[0].transpose(0, 2).contiguous().slice(0, 1, 3); },
      [](const Tensors& in) { return in[0].select(1, 2).unsqueeze(1).expand({2, 2, 3, 4}).clone(); },
      [](const Tensors& in) { return in[0].slice(0, 0, 1).squeeze(); },
      [](const Tensors& in) { return cat({in[0], in[0].slice(1, 1, 2)}, 1); },
      [](const Tensors& in) { return stack({in[0], in[0] * 2}, 2); }};
  for (const Function& function : functions) {
    for (const DType dtype : {bf16, f64}) {
      expect_right_gradients(function, {any_layout(normal({2, 3, 4}, device, dtype))});
    }
  }
}

CPU_TEST("views, cat and stack: bad arguments are refused") {
  const Tensor x = zeros({2, 3});
  EXPECT_ERROR(x.reshape({4, -1}),
               "reshape: the shape must hold the 6 elements of f32[2,3] cpu, but is [4,-1]");
  EXPECT_ERROR(x.reshape({-1, -1}), "reshape: at most one size may be -1");
  EXPECT_ERROR(zeros({0}).reshape({0, -1}), "reshape: -1 is ambiguous");
  EXPECT_ERROR(x.transpose(0, 2), "transpose: dim must be from -2 to 1");
  EXPECT_ERROR(x.permute({1, -1}), "permute: dims must list each axis once");
  EXPECT_ERROR(x.permute({0}), "permute: dims must list every axis");
  EXPECT_ERROR(x.select(0, 2), "select: the index must lie within axis 0");
  EXPECT_ERROR(x.expand({4, 3}), "expand: only sizes of 1 can grow");
  EXPECT_ERROR(cat({}, 0), "cat: there must be a tensor to join");
  EXPECT_ERROR(cat({x, zeros({2, 2})}, 0), "cat: shapes may differ only along axis 0");
  EXPECT_ERROR(cat({x, x.to(f16)}, 0), "must have the same dtype and device");
  EXPECT_ERROR(stack({x, zeros({3, 3})}), "stack: shapes must be equal");
}

}  // namespace
}  // namespace backreel::testing
