#include <cmath>

#include "tests/support/testing.h"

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

DEVICE_TEST("optimizers: master weights accumulate small steps, and follow a write from outside") {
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

DEVICE_TEST("clip_grad_norm: matches f64 for any sizes and dtypes, in next to no memory") {
  Tensors parameters;
  Tensors expected;
  Tensor squares = scalar(0, {.dtype = f64, .device = device});
  for (const int64_t size : {0, 1, 4095, 4096, 4097, 9002, 300'000}) {
    for (const DType dtype : kFloats) {
      const Tensor grad = normal({size}, device, dtype);
      parameters.push_back(leaf(grad));
      parameters.back().backward(grad);
      squares = squares + sum(square(expected.emplace_back(grad.to(f64))));
    }
  }
  const size_t before = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  const Tensor norm = clip_grad_norm(parameters, 500);
  CHECK(memory_stats(device).peak_bytes - before < 30'000);
  expect_rounded(norm, sqrt(squares));
  for (size_t i = 0; i < parameters.size(); ++i) {
    expect_rounded(parameters[i].grad(), expected[i] * (500 / norm));
  }
}

DEVICE_TEST("clip_grad_norm: is right at any scale, and makes no NaN") {
  const auto clipped = [&](const std::vector<double>& values, DType dtype, double max_norm) {
    const Tensor w = leaf(zeros({2}, {.dtype = dtype, .device = device}));
    w.backward(floats(values, {2}, device, dtype));
    const Tensor norm = clip_grad_norm({w}, max_norm);
    return cat({norm.reshape({1}), w.grad().to(f64)});
  };
  for (const DType dtype : kFloats) {
    expect_values(clipped({kInf, 0.5}, dtype, 1), {kInf, kInf, 0.5});
    expect_values(clipped({kNan, 0.5}, dtype, 1), {kNan, kNan, 0.5});
    expect_values(clipped({0, 0}, dtype, 0), {0, 0, 0});
  }
  expect_values(clipped({0x3p-30, 0x4p-30}, f32, 0x6p-30), {0x5p-30, 0x3p-30, 0x4p-30});
  expect_values(clipped({0x3p120, 0x4p120}, f32, 0x5p-40), {0x5p120, 0x3p-40, 0x4p-40});
  expect_values(clipped({0x3p700, 0x4p700}, f64, 5), {0x5p700, 3, 4});
  expect_values(clip_grad_norm({leaf(ones({1}, {.device = device}))}, 1), {0});
}

// In f64, scaling a gradient in place rounds it as the update does.
template <class Optimizer>
void expect_like_two_calls(Device device, const auto& options, bool is_captured) {
  Tensors weights;
  Tensors twins;
  for (const int64_t size : {0, 5, 4097}) {
    for (const DType dtype : kFloats) {
      weights.push_back(leaf(any_layout(normal({size}, device, dtype))));
      twins.push_back(leaf(weights.back().detach().to(f64).clone()));
    }
  }
  Optimizer optimizer(weights, options);
  Optimizer of_twins(twins, options);
  Function step = [&](const Tensors& grads) {
    optimizer.zero_grad();
    for (size_t i = 0; i < grads.size(); ++i) weights[i].backward(grads[i]);
    return optimizer.clip_and_step(100);
  };
  if (is_captured) step = capture(device, step);
  for (const double size : {8.0, 0.5, 100.0}) {
    Tensors grads;
    for (const Tensor& twin : twins) {
      grads.push_back(normal(twin.shape(), device, weights[grads.size()].dtype()) * size);
      twin.backward(grads.back().to(f64));
    }
    const Tensor norm = step(grads);
    expect_rounded(norm, clip_grad_norm(twins, 100));
    of_twins.step();
    of_twins.zero_grad();
    for (size_t i = 0; i < weights.size(); ++i) {
      expect_rounded(weights[i], twins[i]);
      expect_same_bits(weights[i].grad(), grads[i]);
    }
  }
}

DEVICE_TEST("clip_and_step: is clip_grad_norm and then step, but leaves the gradients as they are") {
  for (const bool is_captured : {false, true}) {
    expect_like_two_calls<AdamW>(device, AdamWOptions{.lr = 0.5, .eps = 0.5}, is_captured);
    expect_like_two_calls<SGD>(device, SGDOptions{.lr = 0.5, .momentum = 0.5}, is_captured);
  }
}

DEVICE_TEST("clip_and_step: refuses only what is still too large once it is clipped") {
  Tensor w = leaf(zeros({2}, {.device = device}));
  SGD sgd({w}, {.lr = 0x1p40});
  AdamW adamw({w}, {.lr = 1, .weight_decay = 0});
  expect_values(adamw.clip_and_step(1), {0});
  w.set_grad(floats({0x3p120, 0x4p120}, {2}, device));
  EXPECT_FAULT(sgd.clip_and_step(0x1p100), "SGD: the gradient of parameter 0");
  EXPECT_FAULT(adamw.clip_and_step(0x1p100), "AdamW: the gradient of parameter 0");
  expect_values(sgd.clip_and_step(0x5p-40), {0x5p120});
  expect_values(w, {-3, -4});
  adamw.clip_and_step(1);
  expect_rounded(w, tensor({-4.0, -5.0}));
}

// A run with a refused step in its middle must end as one without it, also with a limit that clips nothing.
template <class Optimizer>
void expect_refused(Device device, DType dtype, double bad, const auto& options, bool is_captured) {
  INFO(bad, " in ", printed(dtype));
  std::vector<Tensors> runs;
  for (const auto& kind : {std::pair{false, false}, {true, false}, {true, true}}) {
    const bool has_bad_step = kind.first;
    const bool clips = kind.second;
    manual_seed(1);
    Tensors& weights = runs.emplace_back();
    weights = {leaf(normal({7}, device, dtype)), leaf(normal({0}, device, dtype)),
               leaf(normal({101, 99}, device, dtype).transpose(0, 1)), leaf(normal({5000}, device, dtype))};
    Optimizer optimizer(weights, options);
    Function step = [&](const Tensors& grads) {
      optimizer.zero_grad();
      for (size_t i = 0; i < grads.size(); ++i) weights[i].backward(grads[i]);
      clips ? void(optimizer.clip_and_step(kInf)) : optimizer.step();
      return Tensor{};
    };
    if (is_captured) step = capture(device, step);
    for (int round = 0; round < 3; ++round) {
      Tensors grads;
      for (const Tensor& weight : weights) grads.push_back(normal(weight.shape(), device, dtype));
      step(grads);
      if (!has_bad_step || round != 1) continue;
      grads[2].select(0, 98).select(0, 100).fill_(bad);
      grads[3].select(0, 0).fill_(bad);
      EXPECT_FAULT(step(grads), ": the gradient of parameter 2 is infinite, NaN or so large");
    }
  }
  for (const Tensors& run : runs) {
    for (size_t i = 0; i < run.size(); ++i) expect_same_bits(run[i], runs[0][i]);
  }
}

DEVICE_TEST("optimizers: a non-finite or overflowing gradient is refused, and the step changes nothing") {
  for (const bool is_captured : {false, true}) {
    for (const DType dtype : kFloats) {
      for (const double bad : {kInf, -kInf, kNan}) {
        expect_refused<AdamW>(device, dtype, bad, AdamWOptions{.lr = 0.1}, is_captured);
        expect_refused<SGD>(device, dtype, bad, SGDOptions{.lr = 0.1, .momentum = bad > 0 ? 0.9 : 0},
                            is_captured);
      }
      expect_refused<AdamW>(device, dtype, dtype == f64 ? 1e160 : 1e21, AdamWOptions{.lr = 0.1}, is_captured);
    }
    expect_refused<SGD>(device, f16, 60'000, SGDOptions{.lr = 2}, is_captured);
  }
}

GPU_TEST("optimizers: a refusal on one device stops the step on all") {
  for (const size_t bad : {0, 1}) {
    const Tensors weights{leaf(ones({3}, {.device = device})), leaf(ones({3}))};
    AdamW optimizer(weights);
    for (size_t i = 0; i < 2; ++i) weights[i].backward(full({3}, i == bad ? kInf : 1, weights[i].options()));
    EXPECT_ERROR(optimizer.step(), "AdamW: the gradient of parameter " + printed(bad));
    EXPECT_ERROR(optimizer.clip_and_step(1), "AdamW: the first parameter and each other");
    for (const Tensor& weight : weights) expect_values(weight, {1, 1, 1});
  }
}

DEVICE_TEST("AdamW: takes a large gradient, a masked weight, and an eps of 0") {
  const Tensor w = leaf(floats({1, -kInf, 1}, {3}, device));
  AdamW optimizer({w}, {.lr = 0.5, .eps = 0, .weight_decay = 0.5});
  step_with(optimizer, w, floats({1e18, 0, 0}, {3}, device));
  expect_rounded(w, tensor({0.25, -kInf, 0.75}));
}

DEVICE_TEST("AdamW: a decay below the weight's ulp is right on average") {
  constexpr int kSteps = 100;
  for (const double lr : {1e-6, 5e-6}) {
    const Tensor start = rand({20'000}, {.device = device}) + 1;
    const Tensors w{leaf(start.clone()), leaf(start.clone())};
    AdamW with({w[0]}, {.lr = lr, .weight_decay = 0.01});
    AdamW without({w[1]}, {.lr = lr, .weight_decay = 0});
    for (int step = 0; step < kSteps; ++step) {
      const Tensor grad = normal(start.shape(), device);
      step_with(with, w[0], grad);
      step_with(without, w[1], grad);
    }
    const auto lost = mean(((w[1] - w[0]) / start).to(f64)).item<double>();
    CHECK(std::abs((lost / (kSteps * lr * 0.01)) - 1) < 0.03);
  }
}

DEVICE_TEST("optimizers: parameters that share memory are refused, and ones that interleave are not") {
  const Tensor whole = zeros({4, 6}, {.dtype = bf16, .device = device});
  const Tensor other = leaf(zeros_like(whole));
  const auto columns = [&](int64_t begin, int64_t end) { return leaf(whole.slice(1, begin, end)); };
  EXPECT_ERROR(AdamW({leaf(whole), other, leaf(whole.transpose(0, 1))}), "shares memory with parameter 0");
  EXPECT_ERROR(SGD({columns(0, 2), other, columns(4, 6), columns(2, 5)}), "SGD: parameter 3 (bf16[4,3] ");
  EXPECT_ERROR(SGD({columns(0, 2), other, columns(4, 6), columns(2, 5)}), "shares memory with parameter 2");
  const Tensors apart{columns(0, 2), columns(2, 2), columns(2, 6)};
  SGD optimizer(apart, {.lr = 1});
  for (const Tensor& part : apart) sum(part).backward();
  optimizer.step();
  expect_exact(whole, -ones({4, 6}));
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
  EXPECT_ERROR(AdamW({w}).clip_and_step(kNan), "AdamW: max_norm must be 0 or more");
}

}  // namespace
}  // namespace backreel::testing
