#include <cmath>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("mixed dtypes: a reduced loss of 16-bit input is f32") {
  const LossOptions summed{.reduction = Reduction::sum};
  const Tensor logits = leaf(zeros({100'000, 4}, {.dtype = f16, .device = device}));
  const Tensor targets = zeros({100'000}, {.dtype = i64});
  const Tensor loss = cross_entropy(logits, targets, summed);
  CHECK(loss.dtype() == f32);
  expect_rounded(loss, scalar(100'000 * std::log(4.0), {.dtype = f64}));
  loss.backward();
  expect_same_bits(logits.grad().select(0, 99'999), floats({-0.75, 0.25, 0.25, 0.25}, {4}, device, f16));
  expect_same_bits(mse_loss(logits, logits + 1, summed), scalar(400'000));

  for (const double gap : {10.0625, 9.9375}) {
    const Tensor close = floats({0, gap, 0, 10}, {2, 2}, device, bf16);
    expect_rounded(cross_entropy(close, tensor({0, 0})), cross_entropy(close.to(f64), tensor({0, 0})));
    expect_same_bits(mse_loss(close, close * 0), scalar(((gap * gap) + 100) / 4));
    CHECK(cross_entropy(close, tensor({0, 0})).dtype() == f32);
    CHECK(cross_entropy(close, tensor({0, 0}), {.reduction = Reduction::none}).dtype() == bf16);
    CHECK(mse_loss(close, close, {.reduction = Reduction::none}).dtype() == bf16);
    CHECK(mse_loss(close.to(f64), close.to(f64)).dtype() == f64);
  }
}

DEVICE_TEST("mixed dtypes: two float scalars combine in the wider") {
  for (const DType first : kFloats) {
    for (const DType second : kFloats) {
      if (first == second) continue;
      const Tensor a = leaf(scalar(256, {.dtype = first, .device = device}));
      const Tensor b = leaf(scalar(0.5, {.dtype = second, .device = device}));
      const Tensors results{a + b, a - b, a * b, a / b, maximum(a, b), minimum(a, b), where(a < b, a, b)};
      const DType wider = first == f64 || second == f64 ? f64 : f32;
      for (const Tensor& result : results) CHECK(result.dtype() == wider);
      expect_values(stack(results), {256.5, 255.5, 128, 512, 256, 0.5, 0.5});
      expect_same_bits(stack({a, b, a}), floats({256, 0.5, 256}, {3}, device, wider));
      results[2].backward(ones_like(a));
      expect_same_bits(a.grad(), scalar(0.5, a.options()));
      expect_same_bits(b.grad(), scalar(256, b.options()));
    }
  }
  const Tensor one = scalar(1, {.device = device});
  EXPECT_ERROR(one + ones({1}, {.dtype = bf16, .device = device}), "must have one dtype");
  EXPECT_ERROR(one + one.to(i32), "must have one dtype");
}

DEVICE_TEST("mixed dtypes: gains, mixes, weights and biases may be f32 beside 16-bit data") {
  const Function norm = [](const Tensors& in) { return rms_norm(in[0], in[1]); };
  const Function mix = [](const Tensors& in) { return token_mix(in[0], in[1]); };
  const Function linear = [](const Tensors& in) { return addmm(in[1], in[0], in[2]); };
  for (const DType dtype : {f16, bf16}) {
    // One width for each access mode of the GPU's row kernel.
    for (const int64_t width : {1, 13, 64, 4096, 9000}) {
      const Tensor x = any_layout(normal({2, 3, width}, device, dtype));
      const Tensor vector = any_layout(normal({width}, device));
      expect_like_unfused(norm, norm, {x, vector});
      expect_like_unfused(mix, mix, {x, vector});
      expect_like_unfused(linear, linear,
                          {normal({5, 7}, device, dtype), vector, normal({7, width}, device, dtype)});

      const Routing routing(randint(0, 4, {3, 2}, {.device = device}), 4);
      const Function combine = [&](const Tensors& in) { return routing.combine(in[0], in[1]); };
      const Tensors routed{x.reshape({6, width}), any_layout(normal({3, 2}, device))};
      expect_like_unfused(combine, combine, routed);
      for (const Tensor& result : {norm({x, vector}), mix({x, vector}), combine(routed)}) {
        CHECK(result.dtype() == dtype);
      }
    }
  }

  // Rounding the bias first would give 0.
  const Tensor one = ones({1, 1}, {.dtype = bf16, .device = device});
  expect_same_bits(addmm(floats({257}, {1}, device), one, one * -256), one);
  EXPECT_ERROR(rms_norm(one, one.select(0, 0).to(f16)), "rms_norm: x and gain must have one dtype");
  EXPECT_ERROR(rms_norm(one.to(f64), one.select(0, 0).to(f32)), "rms_norm: x and gain must have one dtype");
}

DEVICE_TEST("index_add: takes integers, exactly and wrapping as + does") {
  for (const DType dtype : kIntegers) {
    const Tensor ids = randint(0, 5, {3000});
    const Tensor source = randint(0, 100, {3000, 3}, {.dtype = dtype});
    const Tensor start = randint(0, 100, {5, 3}, {.dtype = dtype});
    const Tensor expected = start.clone();
    for (int64_t i = 0; i < ids.numel(); ++i) {
      Tensor row = expected.select(0, ids.data<int64_t>()[i]);
      row.copy_(row + source.select(0, i));
    }
    expect_same_bits(
        index_add(start.to(device), 0, any_index_form(ids, device), any_layout(source.to(device))), expected);
  }
  constexpr int64_t kLarge = (int64_t{1} << 60) + 1;
  expect_same_bits(index_add(integers({1}, device), 0, tensor({0, 0}), integers({kLarge, kLarge}, device)),
                   tensor({(2 * kLarge) + 1}));
}

}  // namespace
}  // namespace backreel::testing
