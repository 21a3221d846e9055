#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Small integers, whose products are exact. Some of cuBLAS's kernels round the product before they add.
Tensor small_integers(const Shape& shape, Device device, DType dtype) {
  return randint(-2, 3, shape).to(dtype).to(device);
}

// The ways to multiply by a weight that is stored as [out, in].
std::array<Function, 3> spellings() {
  return {[](const Tensors& in) { return linear(in[0], in[1]); },
          [](const Tensors& in) { return matmul(in[0], in[1].transpose(0, 1)); },
          [](const Tensors& in) { return addmm(zeros({}, in[0].options()), in[0], in[1].transpose(0, 1)); }};
}

DEVICE_TEST("linear: a case worked by hand") {
  const Tensor x = leaf(floats({1, 2}, {2}, device));
  const Tensor weight = leaf(floats({1, 10, 2, 20, 3, 30}, {3, 2}, device));
  const Tensor bias = leaf(floats({100, 200, 300}, {3}, device));
  const Tensor y = linear(x, weight, bias);
  expect_exact(y, tensor({121.0, 242.0, 363.0}));
  y.backward(floats({1, 0, -2}, {3}, device));
  expect_values(x.grad(), {-5, -50});
  expect_values(weight.grad(), {1, 2, 0, 0, -2, -4});
  expect_values(bias.grad(), {1, 0, -2});
  expect_values(bias, {100, 200, 300});
}

DEVICE_TEST("linear: any shapes, strides and float types are as the reference") {
  for_each_seed(60, [&] {
    constexpr std::array<int64_t, 5> kSizes{0, 1, 5, 16, 43};
    const DType dtype = any_of(kFloats);
    const Shape weight_shape{any_of(kSizes), any_of(kSizes)};
    Shape shape = any_shape(0, 3, 0, 5);
    shape.push_back(weight_shape[1]);
    INFO(shape, " by ", weight_shape, " in ", dtype);
    with_each_kernel(device, [&] {
      const Tensor x = leaf(any_layout(small_integers(shape, device, dtype)));
      const Tensor weight = leaf(any_layout(small_integers(weight_shape, device, dtype)));
      const DType bias_dtype = dtype != f64 && any_bool() ? f32 : dtype;
      const Tensor bias =
          any_bool() ? leaf(any_layout(normal({weight_shape[0]}, device, bias_dtype))) : Tensor{};
      const Tensor y = linear(x, weight, bias);
      CHECK(y.dtype() == dtype);
      expect_rounded(y, reference::linear(x, weight, bias));

      const Tensor dy = any_layout(normal(y.shape(), device, dtype));
      y.backward(dy);
      const reference::LinearGrads expected = reference::linear_backward(dy, x, weight);
      expect_rounded(x.grad(), expected.dx);
      expect_rounded(weight.grad(), expected.dweight);
      if (bias.defined()) expect_rounded(bias.grad(), expected.dbias);
    });
  });
}

DEVICE_TEST("linear: a few rows, whose lines are aligned or not, are as the reference") {
  for_each_seed(60, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t in = any_of(std::array{8, 248, 520, 1024, 1032, 2048});
    const int64_t out = any_of(std::array{1, 7, 33});
    // NaN lies between the lines.
    const auto lines = [&](int64_t count) {
      const int64_t start = any_of(std::array{0, 0, 8, 8, 1});
      Tensor matrix =
          full({count, in + 16}, kNan, {.dtype = dtype, .device = device}).slice(1, start, start + in);
      matrix.copy_(randint(-1, 2, {count, in}));
      return matrix;
    };
    const Tensor x = lines(any_of(std::array{1, 1, 3, 8, 9}));
    const Tensor weight = lines(out);
    const Tensor bias =
        any_bool() ? small_integers({out}, device, dtype != f64 && any_bool() ? f32 : dtype) : Tensor{};
    INFO(x.shape(), " by ", weight.shape(), " in ", dtype);
    expect_exact(linear(x, weight, bias), reference::linear(x, weight, bias));
  });
}

DEVICE_TEST("matmul: a few rows of a gradient are added to in place") {
  for (const DType dtype : kFloats) {
    const Tensor x = leaf(small_integers({3, 5}, device, dtype));
    const Tensor weight = small_integers({5, 16}, device, dtype);
    const Tensor dy = small_integers({3, 16}, device, dtype);
    const Tensor y = matmul(x, weight) + matmul(x, weight) + matmul(x, weight);
    y.backward(dy);
    expect_exact(x.grad(), 3 * reference::linear(dy, weight, {}));
  }
}

DEVICE_TEST("linear: it reads the weights that the op before it wrote") {
  const Tensor x = ones({1, 512}, {.device = device});
  Tensor weight = zeros({300, 512}, x.options());
  const Function step = capture(device, [&](const Tensors& value) {
    weight.copy_(value[0]);
    return linear(x, weight);
  });
  for (const double value : {1, 2, 3}) expect_exact(step({scalar(value)}), full({1, 300}, 512 * value));
}

DEVICE_TEST("linear: gradients of a weight and an input that are used again") {
  for (const Function& layer : spellings()) {
    const auto twice = [&](const Tensors& in) { return layer({layer(in), in[1]}) * layer(in) + in[0]; };
    const Tensors inputs{normal({2, 3, 4}, device), normal({4, 4}, device)};
    expect_right_gradients(twice, inputs);
    expect_right_gradients([&](const Tensors& in) { return checkpoint(Function(twice), in); }, inputs);
  }
}

DEVICE_TEST("matmul: a view that only resembles a weight's transpose gets its own gradient") {
  const std::array<Function, 4> views{[](const Tensors& in) { return in[1].reshape({4, 3}); },
                                      [](const Tensors& in) { return in[1].slice(0, 1).transpose(0, 1); },
                                      [](const Tensors& in) { return in[1].reshape({4, 3}).transpose(0, 1); },
                                      [](const Tensors& in) { return (in[1] * in[1]).transpose(0, 1); }};
  for (const Function& view : views) {
    const auto product = [&](const Tensors& in) {
      const Tensor b = view(in);
      return matmul(in[0].slice(1, 0, b.size(0)), b) * sum(b);
    };
    expect_right_gradients(product, {normal({2, 4}, device), normal({3, 4}, device)});
  }
}

// A GPU's peak has cuBLAS's workspace.
CPU_TEST("linear: a weight's gradient takes one buffer, however often the weight is used") {
  for (const Function& layer : spellings()) {
    const Tensor x = normal({1, 2, 256}, device);
    const Tensor weight = leaf(normal({128, 256}, device));
    const Tensor loss = sum(layer({x, weight}) + layer({x, weight}) + layer({x, weight}));
    const size_t before = memory_stats(device).live_bytes;
    reset_peak_memory(device);
    loss.backward();
    CHECK(memory_stats(device).peak_bytes - before < 5 * static_cast<size_t>(weight.numel()));
    CHECK(weight.grad().is_contiguous());
    expect_rounded(weight.grad(), (3 * sum(x, 1)).expand({128, 256}));
  }
}

DEVICE_TEST("linear: a frozen weight's input is not kept") {
  const Tensor source = leaf(normal({64, 256}, device));
  const Tensor weight = normal({1, 256}, device);
  const size_t before = memory_stats(device).live_bytes;
  const Tensor y = linear(source.clone(), weight);
  CHECK(memory_stats(device).live_bytes - before < static_cast<size_t>(source.numel()));
  sum(y).backward();
  expect_exact(source.grad(), weight.expand({64, 256}));
}

DEVICE_TEST("linear: 16-bit gradients of many terms are rounded once") {
  const Tensor x = ones({4099, 1}, {.dtype = bf16, .device = device});
  for (const Function& layer : spellings()) {
    Tensor weight = leaf(ones({2, 1}, x.options()));
    weight.set_grad_dtype(f32);
    sum(layer({x, weight})).backward();
    expect_values(weight.grad(), {4099, 4099});
  }
  const Tensor bias = leaf(zeros({2}, {.device = device}));
  sum(linear(x, ones({2, 1}, x.options()), bias)).backward();
  expect_values(bias.grad(), {4099, 4099});
}

CPU_TEST("linear: bad arguments are refused") {
  EXPECT_ERROR(
      linear(ones({2, 3}), ones({3, 4})),
      "linear: x must be [..., in] and the weight [out, in], but they are f32[2,3] cpu and f32[3,4]");
  EXPECT_ERROR(linear(scalar(1), ones({1, 1})), "linear: x must be");
  EXPECT_ERROR(linear(ones({3}), ones({3})), "linear: x must be");
  EXPECT_ERROR(linear(ones({3}), ones({4, 3}).to(f64)), "linear: x and the weight must have one dtype");
  EXPECT_ERROR(linear(ones({3}), ones({4, 3}), ones({3})), "linear: the bias must be [out] for the weight");
  EXPECT_ERROR(linear(ones({3}), ones({4, 3}), ones({4}).to(f16)), "x and the bias must have one dtype");
}

}  // namespace
}  // namespace backreel::testing
