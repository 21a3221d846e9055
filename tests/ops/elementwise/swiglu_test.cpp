#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Tensor fused(const Tensors& in) { return swiglu(in[0], in[1]); }

DEVICE_TEST("swiglu: any shapes, layouts and float types") {
  for_each_seed(40, [&] {
    const DType dtype = any_of(kFloats);
    Shape shape = any_shape(0, 2, 0, 4);
    if (any_bool()) shape.push_back(any_of(std::array{8, 19, 32}));
    const Tensor gate = any_layout(normal(shape, device, dtype)).set_requires_grad();
    const Tensor up = any_layout(normal(shape, device, dtype)).set_requires_grad();
    const Tensor dy = any_layout(normal(shape, device, dtype));
    expect_rounded(swiglu(gate, up), reference::swiglu(gate, up));
    swiglu(gate, up).backward(dy);
    const reference::SwigluGrads expected = reference::swiglu_backward(dy, gate, up);
    expect_rounded(gate.grad(), expected.dgate);
    expect_rounded(up.grad(), expected.dup);
  });
}

DEVICE_TEST("swiglu: broadcasts") {
  expect_right_gradients(fused, {normal({2, 1, 3}, device), normal({4, 1}, device)});
}

DEVICE_TEST("swiglu: the halves of one tensor give the bits of their copies") {
  // The last crosses the CPU's tasks inside a row.
  for (const Shape& shape :
       {Shape{2}, Shape{3, 2}, Shape{1, 32}, Shape{2, 3, 48}, Shape{5, 38}, Shape{70, 496}}) {
    for (const DType dtype : kFloats) {
      INFO(shape, " of ", dtype);
      const Tensor x = leaf(normal(shape, device, dtype));
      const Tensors halves = split(x, x.size(-1) / 2, -1);
      const Tensors copies{leaf(halves[0].detach().clone()), leaf(halves[1].detach().clone())};
      const Tensor dy = normal(halves[0].shape(), device, dtype);
      expect_same_bits(fused(halves), fused(copies));
      fused(halves).backward(dy);
      fused(copies).backward(dy);
      expect_same_bits(x.grad(), cat({copies[0].grad(), copies[1].grad()}, -1));
    }
  }
}

DEVICE_TEST("swiglu: the gradient of split halves is written once") {
  const Tensor x = leaf(normal({64, 256}, device));
  const Tensors halves = split(x, 128, 1);
  const Tensor y = fused(halves);
  const Tensor dy = ones_like(y);
  reset_peak_memory(device);
  const size_t before = memory_stats(device).live_bytes;
  y.backward(dy);
  CHECK(memory_stats(device).peak_bytes - before < 3 * sizeof(float) * y.numel());
}

DEVICE_TEST("swiglu: one tensor as both inputs, and a frozen input") {
  const Tensor x = normal({3, 8}, device, f64);
  expect_right_gradients([](const Tensors& in) { return swiglu(in[0], in[0]); }, {x});
  expect_right_gradients(fused, {leaf(x), x + 1});
  expect_right_gradients(fused, {x + 1, leaf(x)});
}

DEVICE_TEST("swiglu: saturates, and a zero gradient hides NaN") {
  const Tensor gate = leaf(floats({-1e30, 1e30, kNan}, {3}, device));
  const Tensor up = leaf(floats({2, 2, 2}, {3}, device));
  const Tensor y = swiglu(gate, up);
  expect_exact(y, tensor({0.0, 2e30, kNan}));
  y.backward(floats({1, 1, 0}, {3}, device));
  expect_values(gate.grad(), {0, 2, 0});
  expect_exact(up.grad(), tensor({0.0, 1e30, 0.0}));
}

DEVICE_TEST("swiglu: bad arguments are refused") {
  const Tensor x = normal({2, 3}, device);
  EXPECT_ERROR(swiglu(x, x.to(bf16)), "swiglu: gate and up must have one dtype");
  EXPECT_ERROR(swiglu(x.to(i32), x.to(i32)), "swiglu: gate must be f16, bf16, f32 or f64");
  EXPECT_ERROR(swiglu(x, x.transpose(0, 1)), "swiglu: shapes must broadcast");
}

}  // namespace
}  // namespace backreel::testing
