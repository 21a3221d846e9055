#include <cmath>

#include "testing.h"

namespace backreel::testing {
namespace {

template <class Optimizer>
void step_with(Optimizer& optimizer, const Tensor& parameter, const Tensor& grad) {
  optimizer.zero_grad();
  parameter.backward(grad);
  optimizer.step();
}

DEVICE_TEST("SGD: momentum and weight decay") {
  const Tensor w = leaf(floats({8}, {1}, device));
  SGD optimizer({w}, {.lr = 0.5, .momentum = 0.5, .weight_decay = 0.25});
  step_with(optimizer, w, floats({2}, {1}, device));
  expect_values(w, {6});
  optimizer.set_lr(1);
  step_with(optimizer, w, floats({1}, {1}, device));
  expect_values(w, {1.5});
}

DEVICE_TEST("AdamW: follows the published rule, in every float type and layout") {
  for (const DType dtype : kFloats) {
    const Tensor w = leaf(any_layout(normal({67, 131}, device, dtype)));
    Tensor expected = w.detach().to(f64).clone();
    Tensor first = zeros_like(expected);
    Tensor second = zeros_like(expected);
    AdamW optimizer({w}, {.beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.1});
    for (int step = 1; step <= 6; ++step) {
      const double lr = 0.05 * step;
      const Tensor grad = normal({67, 131}, device, dtype);
      optimizer.set_lr(lr);
      step_with(optimizer, w, grad);
      first = (0.8 * first) + (0.2 * grad.to(f64));
      second = (0.95 * second) + (0.05 * square(grad.to(f64)));
      expected = (expected * (1 - (lr * 0.1))) - (lr * (first / (1 - std::pow(0.8, step))) /
                                                  (sqrt(second / (1 - std::pow(0.95, step))) + 1e-3));
      expect_rounded(w, expected);
    }
  }
}

DEVICE_TEST("optimizers: many parameters of mixed kinds step together as each would alone") {
  Tensors together;
  Tensors alone;
  for (int i = 0; i < 100; ++i) {
    const int64_t size = any_of(std::array{0, 1, 5, 4095, 4096, 4097, 9002});
    const Tensor values = normal({size}, i % 10 == 0 ? Device::cpu() : device, any_of(kFloats));
    together.push_back(leaf(any_layout(values.clone())));
    alone.push_back(leaf(values));
    if (element_size(values.dtype()) > 2 || any_bool()) continue;
    together.back().set_grad_dtype(f32);
    alone.back().set_grad_dtype(f32);
  }
  AdamW optimizer(together, {.lr = 0.1});
  std::vector<AdamW> singles;
  for (const Tensor& parameter : alone) singles.emplace_back(Tensors{parameter}, AdamWOptions{.lr = 0.1});
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    for (size_t i = 0; i < alone.size(); ++i) {
      if (any_between(0, 3) == 0) continue;  // So the parameters' step counts differ.
      const Tensor grad = normal(alone[i].shape(), alone[i].device(), alone[i].dtype());
      together[i].backward(grad);
      step_with(singles[i], alone[i], grad);
    }
    optimizer.step();
  }
  for (size_t i = 0; i < alone.size(); ++i) expect_same_bits(together[i], alone[i]);
}

DEVICE_TEST("optimizers: masters collect small steps, and follow a write from outside") {
  Tensor w = leaf(ones({1}, {.dtype = bf16, .device = device}));
  w.set_grad_dtype(f32);
  AdamW optimizer({w}, {.lr = 0x1p-12, .weight_decay = 0});
  for (int step = 0; step < 64; ++step) step_with(optimizer, w, ones_like(w));
  expect_values(w, {1 - 0x1p-6});
  w.detach().fill_(5);
  step_with(optimizer, w, ones_like(w));
  expect_values(w, {5});
}

DEVICE_TEST("optimizers: skip a parameter that has no gradient") {
  const Tensor used = leaf(floats({1}, {1}, device));
  const Tensor unused = leaf(floats({1}, {1}, device));
  AdamW optimizer({used, unused}, {.lr = 0.5, .eps = 0, .weight_decay = 1});
  step_with(optimizer, used, ones_like(used));
  expect_rounded(cat({used, unused}, 0), tensor({0.0, 1.0}));
  optimizer.zero_grad();
  CHECK_FALSE(used.grad().defined());
}

DEVICE_TEST("clip_grad_norm: scales all gradients together") {
  const Tensors parameters{leaf(normal({1}, device, f16)), leaf(normal({2}, device)),
                           leaf(normal({1}, device))};
  parameters[0].backward(floats({3000}, {1}, device, f16));
  parameters[1].backward(floats({0, -4000}, {2}, device));
  expect_values(clip_grad_norm(parameters, 1e4), {5000});
  expect_values(parameters[1].grad(), {0, -4000});
  expect_values(clip_grad_norm(parameters, 5), {5000});
  expect_rounded(parameters[0].grad(), tensor({3.0}));
  expect_rounded(parameters[1].grad(), tensor({0.0, -4.0}));
}

CPU_TEST("optimizers: bad parameters are refused with the remedy") {
  const Tensor w = leaf(ones({2}));
  EXPECT_ERROR(AdamW({ones({2})}),
               "AdamW: parameter 0 (f32[2] cpu) is not tracked. Call set_requires_grad()");
  EXPECT_ERROR(AdamW({w, w}),
               "AdamW: parameter 1 (f32[2] cpu) repeats parameter 0. List a shared parameter once");
  EXPECT_ERROR(AdamW({w * 0.02}), "not a leaf, so it would get no gradient. Scale or move it first");
  EXPECT_ERROR(SGD({leaf(w.expand({2, 2}))}), "SGD: parameter 0 (f32[2,2] cpu) is an expanded view");
  EXPECT_ERROR(SGD(Tensors{}), "SGD: there must be a parameter");
  EXPECT_ERROR(AdamW({w}, {.beta2 = 1}), "AdamW: beta2 must be in [0, 1), but is 1");
  EXPECT_ERROR(SGD({w}).set_lr(kNan), "SGD: lr must be finite and 0 or more");
  EXPECT_ERROR(clip_grad_norm({w}, -1), "clip_grad_norm: max_norm must be 0 or more");
}

}  // namespace
}  // namespace backreel::testing
