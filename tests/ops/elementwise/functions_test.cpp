#include <cmath>

#include "tests/ops/reference/like_reference.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("rsqrt, softplus, gelu_tanh and a number's powers: as the reference") {
  for (const DType dtype : kFloats) {
    INFO(dtype);
    const Tensor x = any_layout(normal({3, 43}, device, dtype) * 2);
    const Tensor positive = any_layout(abs(x) + 0.25);
    expect_like_reference(rsqrt, positive, reference::rsqrt(positive),
                          [&](const Tensor& dy) { return reference::rsqrt_backward(dy, positive); });
    expect_like_reference(softplus, x, reference::softplus(x),
                          [&](const Tensor& dy) { return reference::softplus_backward(dy, x); });
    expect_like_reference(gelu_tanh, x, reference::gelu_tanh(x),
                          [&](const Tensor& dy) { return reference::gelu_tanh_backward(dy, x); });
    expect_like_reference([](const Tensor& in) { return pow(0.7, in); }, x, reference::pow(0.7, x),
                          [&](const Tensor& dy) { return reference::pow_backward(dy, 0.7, x); });
  }
  expect_right_gradients(
      [](const Tensors& in) {
        return stack({rsqrt(exp(in[0])), softplus(in[0]), gelu_tanh(in[0]), pow(3, in[0])});
      },
      {normal({9}, device, f64)});
}

DEVICE_TEST("softplus and gelu_tanh: saturate without overflow") {
  for (const DType dtype : {bf16, f32, f64}) {
    const Tensor x = leaf(floats({-0x1p127, -1000, 1000, 0x1p127, kNan}, {5}, device, dtype));
    expect_values(softplus(x), {0, 0, 1000, 0x1p127, kNan});
    expect_values(gelu_tanh(x), {0, 0, 1000, 0x1p127, kNan});
    (softplus(x) + gelu_tanh(x)).backward(ones_like(x));
    expect_values(x.grad(), {0, 0, 2, 2, kNan});
  }
  expect_values(softplus(floats({-kInf, kInf}, {2}, device)), {0, kInf});
  assert_close(softplus(floats({-50}, {1}, device)), tensor({std::exp(-50.0)}), {.atol = 0});
  expect_values(rsqrt(floats({0, 0x1p-140, kInf, -1}, {4}, device)), {kInf, 0x1p70, 0, kNan});
}

DEVICE_TEST("a number's powers: the base is not rounded, and the special cases are those of C") {
  expect_values(pow(10, floats({0, 1, 2, 7}, {4}, device)), {1, 10, 100, 1e7});
  assert_close(pow(0.9999, floats({1e5}, {1}, device)), tensor({std::pow(0.9999, 1e5)}), {.atol = 0});
  assert_close(pow(1e-60, floats({0.25}, {1}, device)), tensor({1e-15}), {.atol = 0});
  const Tensor x = floats({-kInf, -1, 0, 0.5, 3, kInf, kNan}, {7}, device);
  for (const double base : {-2.0, 0.0, 0.25, 1.0, kInf, kNan}) {
    INFO("base ", base);
    expect_like_reference([&](const Tensor& in) { return pow(base, in); }, x, reference::pow(base, x),
                          [&](const Tensor& dy) { return reference::pow_backward(dy, base, x); });
  }
  EXPECT_ERROR(pow(2, integers({1}, device)), "pow: the exponent must be f16, bf16, f32 or f64");
}

}  // namespace
}  // namespace backreel::testing
