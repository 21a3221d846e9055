#include <numbers>

#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

// The result, and the gradients of x and of whichever weights are defined.
void expect_like_reference(const Tensor& values, int64_t groups, const Tensor& gains, const Tensor& biases,
                           double eps = 1e-5) {
  INFO(values.dtype(), values.shape(), " in ", groups, " groups");
  const Tensor x = leaf(values);
  const Tensor gain = gains.defined() ? leaf(gains) : gains;
  const Tensor bias = biases.defined() ? leaf(biases) : biases;
  const Tensor y = groups == 1 ? layer_norm(x, gain, bias, eps) : group_norm(x, groups, gain, bias, eps);
  CHECK(y.dtype() == x.dtype());
  expect_rounded(y, reference::group_norm(x, groups, gain, bias, eps));

  const Tensor dy = any_layout(normal(x.shape(), x.device(), x.dtype()));
  y.backward(dy);
  const reference::NormGrads expected = reference::group_norm_backward(dy, x, groups, gain, eps);
  expect_rounded(x.grad(), expected.dx);
  if (gain.defined()) expect_rounded(gain.grad(), expected.dgain);
  if (bias.defined()) expect_rounded(bias.grad(), expected.dbias);
}

void expect_like_reference(int64_t rows, int64_t groups, int64_t width, Device device, DType dtype) {
  const DType weight_dtype = dtype != f64 && any_bool() ? f32 : dtype;
  expect_like_reference(normal({rows, groups * width}, device, dtype), groups,
                        normal({groups * width}, device, weight_dtype),
                        normal({groups * width}, device, weight_dtype));
}

DEVICE_TEST("layer_norm and group_norm: worked by hand") {
  const Tensor x = floats({-5, -3, 3, 5}, {1, 4}, device);
  const Tensor gain = floats({1, 2, 3, 4}, {4}, device);
  const Tensor bias = floats({0, 10, 20, 30}, {4}, device);
  for (const auto& norm : {layer_norm, reference::layer_norm}) {
    expect_rounded(norm(x + 7, gain, bias, 8), tensor({-1.0, 8.8, 21.8, 34.0}, {1, 4}));
  }
  for (const auto& norm : {group_norm, reference::group_norm}) {
    expect_values(norm(x, 2, gain, bias, 3), {-0.5, 11, 18.5, 32});
    expect_values(norm(x, 2, {}, {}, 0), {-1, 1, -1, 1});
    expect_values(norm(x, 4, gain, bias, 1), {0, 10, 20, 30});
  }
}

DEVICE_TEST("group_norm: as the reference, for random shapes, layouts and weights") {
  for_each_seed(80, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t groups = any_between(1, 4);
    const int64_t width = groups * (any_bool() ? any_between(0, 19) : 8 * any_between(1, 9));
    const auto any_weight = [&] {
      if (any_between(0, 3) == 0) return Tensor{};
      return any_layout(normal({width}, device, dtype != f64 && any_bool() ? f32 : dtype));
    };
    const Tensor x = any_layout(normal({any_between(0, 3), any_between(1, 3), width}, device, dtype));
    const Tensor gain = any_weight();
    expect_like_reference(x, groups, gain, any_weight(), 0.01);
  });
}

DEVICE_TEST("group_norm: at each kind of width, with one group and with three") {
  for (const int64_t width : {8, 264, 1025, 3000, 8200}) {
    for (const int64_t groups : {1, 3}) {
      for (const DType dtype : {bf16, f32}) expect_like_reference(2, groups, width, device, dtype);
    }
  }
}

DEVICE_TEST("group_norm: more rows than thread groups, and more groups too [slow]") {
  for (const DType dtype : {bf16, f32}) {
    for (const auto& [rows, groups, width] : {std::array<int64_t, 3>{600, 64, 64},
                                              {3000, 7, 24},
                                              {9000, 5, 13},
                                              {2, 140001, 8},
                                              {100, 3, 8200},
                                              {600, 1, 4096}}) {
      expect_like_reference(rows, groups, width, device, dtype);
    }
  }
}

DEVICE_TEST("group_norm: gradients agree with finite differences, whichever inputs are tracked") {
  const Tensors inputs{normal({2, 3, 10}, device), normal({10}, device), normal({10}, device)};
  expect_right_gradients([](const Tensors& in) { return layer_norm(in[0], in[1], in[2], 0.1); }, inputs);
  const Function norm = [](const Tensors& in) { return group_norm(in[0], 2, in[1], in[2]); };
  expect_right_gradients(norm, inputs);

  const Tensor dy = normal({2, 3, 10}, device);
  const auto [dx, dgain, dbias] = reference::group_norm_backward(dy, inputs[0], 2, inputs[1]);
  for (const auto& [index, expected] : {std::pair{0, dx}, {1, dgain}, {2, dbias}}) {
    Tensors one_tracked = inputs;
    one_tracked[index] = leaf(inputs[index]);
    norm(one_tracked).backward(dy);
    expect_rounded(one_tracked[index].grad(), expected);
  }
}

DEVICE_TEST("group_norm: adds its gradient to that of a residual path") {
  const Function residual = [](const Tensors& in) { return cat({group_norm(in[0], 3, in[1]), in[0]}, 0); };
  for (const DType dtype : {bf16, f32}) {
    const Tensor x = leaf(normal({5, 48}, device, dtype));
    const Tensor gain = normal({48}, device, dtype);
    const Tensor dy = normal({10, 48}, device, dtype);
    residual({x, gain}).backward(dy);
    const Tensor through_norm = reference::group_norm_backward(dy.slice(0, 0, 5), x, 3, gain).dx;
    expect_rounded(x.grad(), through_norm + dy.slice(0, 5).to(Device::cpu()).to(f64));
  }
}

DEVICE_TEST("group_norm: a mean that is large beside the spread costs no digits") {
  for (const auto& [dtype, mean] : {std::pair{f16, 1000.0}, {bf16, 200.0}, {f32, -1e7}, {f64, 1e15}}) {
    for (const int64_t width : {24, 1001}) {
      // Sums of small integers are exact, so moving them by the mean must change nothing.
      const Tensor spread = randint(-3, 4, {3, 2 * width}).to(device).to(dtype);
      const Tensor gain = normal({2 * width}, device, dtype);
      expect_rounded(group_norm(spread + mean, 2, gain), reference::group_norm(spread, 2, gain));
      expect_like_reference(spread + mean, 2, gain, {});
    }
  }
}

DEVICE_TEST("group_norm: huge, tiny, constant and NaN groups") {
  const double root = std::numbers::sqrt3;
  for (const DType dtype : {bf16, f32}) {
    for (const double size : {3e38, 1e-30}) {
      expect_rounded(layer_norm(floats({size, size, size, -size}, {4}, device, dtype), {}, {}, 0),
                     tensor({1 / root, 1 / root, 1 / root, -root}));
    }
  }
  for (const DType dtype : kFloats) {
    expect_exact(layer_norm(full({7}, 1234.567, {.dtype = dtype, .device = device}), {}), zeros({7}));
    expect_values(group_norm(floats({kNan, 1, 2, 4, kInf, 0}, {6}, device, dtype), 3, {}, {}, 0),
                  {kNan, kNan, -1, 1, kNan, kNan});
  }
}

DEVICE_TEST("group_norm: inside capture and checkpoint") {
  const Tensors inputs{leaf(normal({3, 16}, device)), leaf(normal({16}, device))};
  int64_t groups = 2;
  const Function norm = [&](const Tensors& in) { return group_norm(layer_norm(in[0], {}), groups, in[1]); };
  const Function captured = capture(device, norm);
  for (int call = 0; call < 2; ++call) {
    const Tensors others{normal({3, 16}, device), normal({16}, device)};
    expect_same_bits(captured(others), norm(others));
  }

  const Tensor dy = normal({3, 16}, device);
  norm(inputs).backward(dy);
  const Tensors again{leaf(inputs[0]), leaf(inputs[1])};
  checkpoint(norm, again).backward(dy);
  for (const int i : {0, 1}) expect_same_bits(again[i].grad(), inputs[i].grad());
  const Tensor y = checkpoint(norm, again);
  groups = 4;
  EXPECT_ERROR(y.backward(dy), "checkpoint: the function must do the same");
}

CPU_TEST("group_norm: the same bits at any number of threads and at any vector level") {
  const Tensors values{normal({101, 259}, device), normal({259}, device), normal({259}, device)};
  const Tensor dy = normal({101, 259}, device);
  const auto results = [&] {
    const Tensors in{leaf(values[0]), leaf(values[1]), leaf(values[2])};
    const Tensor y = group_norm(in[0], 7, in[1], in[2]);
    y.backward(dy);
    return cat({y.reshape({-1}), in[0].grad().reshape({-1}), in[1].grad(), in[2].grad()});
  };
  const Tensor expected = results();
  with_each_thread_count([&] { expect_same_bits(results(), expected); });
  with_each_vector_level([&] { expect_same_bits(results(), expected); });
}

DEVICE_TEST("layer_norm and group_norm: bad arguments are refused") {
  const Tensor x = normal({2, 6}, device);
  const Tensor gain = normal({6}, device);
  EXPECT_ERROR(layer_norm(x, gain.slice(0, 1)), "layer_norm: gain must be [6] for x f32[2,6]");
  EXPECT_ERROR(group_norm(x, 2, gain, x), "group_norm: bias must be [6] for x f32[2,6]");
  EXPECT_ERROR(layer_norm(x, gain, gain.to(f64)), "bias");
  EXPECT_ERROR(layer_norm(x.to(i32), {}), "layer_norm: x must be f16, bf16, f32 or f64");
  EXPECT_ERROR(layer_norm(sum(x), {}), "layer_norm: x must have an axis");
  EXPECT_ERROR(layer_norm(x, gain, {}, kNan), "layer_norm: eps must be 0 or more");
  for (const int64_t groups : {-2, 0, 4, 12}) {
    EXPECT_ERROR(group_norm(x, groups, gain),
                 "group_norm: groups must be 1 or more and divide the last axis");
  }
}

}  // namespace
}  // namespace backreel::testing
