#include <cmath>
#include <utility>

#include "tests/ops/reference/like_reference.h"

namespace backreel::testing {
namespace {

void expect_both_right(const Tensor& x, int dim, double eps) {
  INFO(x.shape(), " of ", x.dtype(), " along ", dim);
  constexpr auto kNorm = reference::ReduceOp::norm;
  expect_like_reference([&](const Tensor& in) { return norm(in, dim, true); }, x,
                        reference::reduce(kNorm, x, {dim}),
                        [&](const Tensor& dy) { return reference::reduce_backward(dy, kNorm, x, {dim}); });
  expect_like_reference([&](const Tensor& in) { return normalize(in, dim, eps); }, x,
                        reference::normalize(x, dim, eps),
                        [&](const Tensor& dy) { return reference::normalize_backward(dy, x, dim, eps); });
}

DEVICE_TEST("norm and normalize: any axis and layout, above and below eps") {
  for_each_seed(50, [&] {
    const Tensor x = any_layout(normal(any_shape(1, 3, 0, 5), device, any_of(kFloats)));
    expect_both_right(x, static_cast<int>(any_between(-x.dim(), x.dim() - 1)), any_bool() ? 1.5 : 0.01);
  });
}

DEVICE_TEST("norm and normalize: rows for each kernel") {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {64, 1001, 4096, 17000}) {
      expect_both_right(normal({width < 4096 ? 3 : 1, width}, device, dtype), 1, 1e-12);
    }
  }
  expect_both_right(normal({70, 515}, device, f64), 0, 1e-12);
}

DEVICE_TEST("norm and normalize: gradients by finite differences") {
  const Tensor x = normal({2, 3, 4}, device, f64);
  expect_right_gradients([](const Tensors& in) { return norm(in[0], 0); }, {x});
  expect_right_gradients([](const Tensors& in) { return normalize(in[0], 1); }, {x});
}

DEVICE_TEST("norm and normalize: no square overflows or underflows") {
  const auto expect_exact_at = [&](DType dtype, std::initializer_list<int> exponents) {
    for (const int exponent : exponents) {
      INFO(dtype, " at 2^", exponent);
      const double unit = std::ldexp(1.0, exponent);
      const Tensor x = leaf(floats({3 * unit, 0, -4 * unit}, {3}, device, dtype));
      expect_exact(norm(x, 0), scalar(5 * unit, {.dtype = f64}));
      const Tensor direction = floats({0.6, 0, -0.8}, {3}, device, f64);
      expect_exact(normalize(x, 0, 0), direction);
      norm(x, 0).backward();
      expect_exact(x.grad(), direction);
    }
  };
  expect_exact_at(f16, {-24, 13});
  expect_exact_at(bf16, {-133, 125});
  expect_exact_at(f32, {-149, -80, 70, 125});
  expect_exact_at(f64, {-1074, -600, -452, 600, 1021});

  const Tensor straddling = floats({5 * 0x1p447, 12 * 0x1p447}, {2}, device, f64);
  expect_values(norm(straddling, 0), {13 * 0x1p447});
}

DEVICE_TEST("normalize: is right where the norm overflows") {
  for (const auto& [dtype, large] : {std::pair{f16, 0x1p15}, {f32, 0x1p127}, {f64, 0x1p1023}}) {
    const Tensor x = full({4}, large, {.dtype = dtype, .device = device});
    expect_values(norm(x, 0), {kInf});
    expect_values(normalize(x, 0), {0.5, 0.5, 0.5, 0.5});
  }
}

DEVICE_TEST("norm and normalize: zeros, NaN and bad arguments") {
  for (const DType dtype : kFloats) {
    const Tensor x = leaf(floats({0, 0, kNan, 1, kInf, 1}, {3, 2}, device, dtype));
    expect_values(norm(x, 1), {0, kNan, kInf});
    norm(x, 1).backward(floats({1, 0, 0}, {3}, device, dtype));
    expect_values(x.grad(), {0, 0, 0, 0, 0, 0});
    for (const double eps : {0.0, 1e-12}) expect_values(normalize(x, 1, eps), {0, 0, kNan, kNan, kNan, 0});
  }
  EXPECT_ERROR(norm(integers({1}, device), 0), "norm: the input must be f16, bf16, f32 or f64");
  EXPECT_ERROR(normalize(normal({2}, device), 0, -1),
               "normalize: eps must be finite and 0 or more, but is -1");
}

}  // namespace
}  // namespace backreel::testing
