#include <cmath>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// From k_k, k_a, and the members of Rwkv7Projections, of which the last two may be left out.
Tensor fused_inputs(const Tensors& in) {
  Rwkv7Projections x{in[2], in[3], in[4], in[5]};
  if (in.size() > 6) x.v_first = in[6];
  if (in.size() > 7) x.v_share = in[7];
  const auto [w, k, v, a, b] = rwkv7_inputs(x, in[0], in[1]);
  return stack({w, k, v, a, b});
}

Tensor unfused_inputs(const Tensors& in) {
  const Tensor rate = sigmoid(in[5]);
  const Tensor kappa = normalize(in[3] * in[0], -1);
  const Tensor v = in.size() > 6 ? in[4] + (in[6] - in[4]) * sigmoid(in[7]) : in[4];
  return stack({-std::exp(-0.5) * sigmoid(in[2]), in[3] * (1 + (rate - 1) * in[1]), v, -kappa, kappa * rate});
}

// From gain, bias, r_k, y, r, k, v and gate.
Tensor fused_output(const Tensors& in) {
  return rwkv7_output(in[3], in[4], in[5], in[6], in[7], {in[0], in[1], in[2]}, 0.25);
}

Tensor unfused_output(const Tensors& in) {
  return (layer_norm(in[3], {}, {}, 0.25) * in[0] + in[1] + sum(in[4] * in[5] * in[2], -1, true) * in[6]) *
         in[7];
}

// Weights, which may be f32 beside 16 bits, and then data.
Tensors any_operands(int weights, int data, const Shape& shape, DType dtype, Device device) {
  Tensors in;
  for (int i = 0; i < weights + data; ++i) {
    const bool is_f32 = i < weights && element_size(dtype) == 2 && any_between(0, 3) == 0;
    in.push_back(
        any_layout(normal(i < weights ? Shape{shape[2], shape[3]} : shape, device, is_f32 ? f32 : dtype)));
  }
  return in;
}

DEVICE_TEST("rwkv7_inputs and rwkv7_output: values") {
  const auto head = [&](double first, double second) {
    return floats({first, second}, {1, 1, 1, 2}, device, f64);
  };
  const auto weight = [&](double first, double second) { return head(first, second).reshape({1, 2}); };
  const double decay = -std::exp(-0.5);
  expect_rounded(fused_inputs({weight(1, 2), weight(1, 4), head(0, kInf), head(3, 2), head(1, 2),
                               head(0, -kInf), head(5, 6), head(0, kInf)}),
                 floats({decay / 2, decay, 1.5, -6, 3, 6, -0.6, -0.8, 0.3, 0}, {5, 1, 1, 1, 2}, device, f64));
  // The norm gives -1 and 1, and the bonus is 11.
  expect_rounded(rwkv7_output(head(1, 5), head(1, 2), head(3, 1), head(1, -1), head(2, 3),
                              {weight(2, 3), weight(1, 0), weight(1, 4)}, 0),
                 head(20, -24));
}

DEVICE_TEST("rwkv7_inputs and rwkv7_output: equal their unfused forms") {
  for_each_seed(60, [&] {
    const Shape shape{any_between(0, 2), any_between(1, 9), any_between(0, 5),
                      any_of(std::array{0, 5, 24, 32, 64, 64, 520, 2056})};
    const DType dtype = any_of(kFloats);
    INFO(shape, " in ", dtype);
    expect_like_unfused(fused_inputs, unfused_inputs,
                        any_operands(2, any_bool() ? 4 : 6, shape, dtype, device));
    expect_like_unfused(fused_output, unfused_output, any_operands(3, 5, shape, dtype, device));
  });
}

DEVICE_TEST("rwkv7_inputs and rwkv7_output: more heads than the GPU has thread groups [slow]") {
  const Shape shape{3, 1001, 3, 64};
  expect_like_unfused(fused_inputs, unfused_inputs, any_operands(2, 6, shape, bf16, device));
  expect_like_unfused(fused_output, unfused_output, any_operands(3, 5, shape, bf16, device));
}

DEVICE_TEST("rwkv7_inputs: keys that are zero, tiny or huge, and a result used alone") {
  for (const double scale : {0.0, 1e-15, 1e30}) {
    Tensors in = any_operands(2, 4, {1, 2, 2, 8}, f32, device);
    in[3] = in[3] * scale;
    expect_like_unfused([](const Tensors& x) { return rwkv7_inputs({x[2], x[3], x[4], x[5]}, x[0], x[1]).b; },
                        [](const Tensors& x) { return unfused_inputs(x).select(0, 4); }, in);
  }
}

DEVICE_TEST("rwkv7_inputs: Inf in a result that is not used reaches no gradient") {
  const Tensor x = normal({1, 2, 2, 8}, device);
  const Tensor weight = normal({2, 8}, device);
  const Tensor share = leaf(x);
  sum(rwkv7_inputs({x, x, x / 0, x, x, share}, weight, weight).w).backward();
  CHECK(sum(share.grad() == 0).item<int64_t>() == share.numel());
}

DEVICE_TEST("rwkv7_inputs and rwkv7_output: bad arguments are refused") {
  const Tensor x = normal({1, 2, 3, 4}, device);
  const Tensor weight = normal({3, 4}, device);
  EXPECT_ERROR(rwkv7_inputs({weight, x, x, x}, weight, weight), "rwkv7_inputs: w must be [B, T, H, K]");
  EXPECT_ERROR(rwkv7_inputs({x, x, x, x.slice(1, 1)}, weight, weight),
               "w and rate must both be [B, T, H, K]");
  EXPECT_ERROR(rwkv7_inputs({x, x, x, x, x}, weight, weight), "go together, but only v_first is given");
  EXPECT_ERROR(rwkv7_inputs({x, x, x, x, {}, x}, weight, weight), "go together, but only v_share is given");
  EXPECT_ERROR(rwkv7_inputs({x, x, x, x}, weight, weight.reshape({12})),
               "k_a must be [H, K] for w f32[1,2,3,4]");
  EXPECT_ERROR(rwkv7_output(x, x, x, x, x.to(f64), {weight, weight, weight}),
               "y and gate must have one dtype");
  EXPECT_ERROR(rwkv7_output(x, x, x, x, x, {weight, {}, weight}), "bias must hold a tensor");
  EXPECT_ERROR(rwkv7_output(x, x, x, x, x, {weight, weight, weight}, -1),
               "rwkv7_output: eps must be 0 or more");
}

}  // namespace
}  // namespace backreel::testing
