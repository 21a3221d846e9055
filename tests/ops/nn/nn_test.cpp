#include <cmath>
#include <numbers>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Each op's definition, from simpler ops.

Tensor plain_softmax(const Tensor& x, int dim) { return exp(x) / sum(exp(x), dim, true); }

Tensor plain_rms_norm(const Tensor& x, const Tensor& gain) {
  return x / sqrt(mean(square(x), -1, true) + 1e-5) * gain;
}

Tensor plain_cross_entropy(const Tensor& logits, const Tensor& targets) {
  return -mean(gather(log(plain_softmax(logits, 1)), 1, targets.unsqueeze(1)));
}

void expect_rows_by_definition(int64_t rows, int64_t width, Device device, DType dtype) {
  INFO(dtype, ", ", rows, " rows of ", width);
  const Tensor x = any_layout(normal({rows, width}, device, dtype));
  const Tensor gain = any_layout(normal({width}, device, dtype));
  const Tensor targets = any_index_form(randint(0, width, {rows}), device);
  const Tensor wide = x.to(f64);
  // Scaled, so that small probabilities are held to a relative error too. f16 lacks the range for that.
  const double scale = dtype == f16 ? 1 : std::exp2(std::floor(std::log2(static_cast<double>(width))));
  expect_rounded(softmax(x, 1) * scale, plain_softmax(wide, 1) * scale);
  expect_rounded(softmax(x, 0), plain_softmax(wide, 0));
  expect_rounded(log_softmax(x, -1), log(plain_softmax(wide, 1)));
  expect_rounded(rms_norm(x, gain), plain_rms_norm(wide, gain.to(f64)));
  expect_rounded(cross_entropy(x, targets), plain_cross_entropy(wide, targets));

  if (width < 5) return;  // There the gradients nearly cancel, which leaves no scale to compare by.
  expect_like_cpu([](const Tensors& in) { return softmax(in[0], 1); }, {x});
  expect_like_cpu([](const Tensors& in) { return log_softmax(in[0], 1); }, {x});
  expect_like_cpu([](const Tensors& in) { return rms_norm(in[0], in[1]); }, {x, gain});
  expect_like_cpu([](const Tensors& in) { return cross_entropy(in[0], in[1]); }, {x, targets});
}

DEVICE_TEST("row ops: follow their definitions at every width") {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {1, 2, 5, 32, 33, 1024, 1025, 3000}) {
      expect_rows_by_definition(11, width, device, dtype);
    }
  }
}

DEVICE_TEST("row ops: follow their definitions at one pack, an odd count of packs, and past the registers") {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {8, 264, 8200}) expect_rows_by_definition(11, width, device, dtype);
  }
}

DEVICE_TEST("row ops: 70000 rows, and rows of 70000 [slow]") {
  for (const int64_t width : {12, 13}) expect_rows_by_definition(70000, width, device, f32);
  for (const int64_t width : {70000, 70001}) expect_rows_by_definition(3, width, device, bf16);
}

DEVICE_TEST("row ops: the bits do not depend on the layout") {
  const Tensor x = normal({9, 264}, device, bf16);
  const Tensor gain = normal({264}, device, bf16);
  for_each_seed(8, [&] {
    expect_same_bits(softmax(any_layout(x), 1), softmax(x, 1));
    expect_same_bits(rms_norm(any_layout(x), any_layout(gain)), rms_norm(x, gain));
  });
}

DEVICE_TEST("rms_norm: adds its gradient to that of a residual path") {
  for (const DType dtype : kFloats) {
    for (const auto& [rows, width] : {std::pair{2100, 8}, {70, 1032}, {5, 8200}, {600, 13}}) {
      const auto with_residual = [](const auto& norm) {
        return [norm](const Tensors& in) { return cat({norm(in[0], in[1]), in[0]}, 0); };
      };
      expect_like_unfused(
          with_residual([](const Tensor& x, const Tensor& gain) { return rms_norm(x, gain); }),
          with_residual(plain_rms_norm),
          {normal({rows, width}, device, dtype), normal({width}, device, dtype)});
    }
  }
}

DEVICE_TEST("row ops: gradients agree with finite differences") {
  const Tensor x = normal({2, 3, 5}, device);
  expect_right_gradients([](const Tensors& in) { return softmax(in[0], 1); }, {x});
  expect_right_gradients([](const Tensors& in) { return log_softmax(in[0], 0); }, {x});
  expect_right_gradients([](const Tensors& in) { return rms_norm(in[0], in[1], 0.1); },
                         {x, normal({5}, device)});
  expect_right_gradients([](const Tensors& in) { return cross_entropy(in[0], tensor({4, -100, 0})); },
                         {x.select(0, 0)});
  expect_right_gradients([](const Tensors& in) { return mse_loss(in[0], in[1]); },
                         {x, normal(x.shape(), device)});
}

DEVICE_TEST("row ops: 16-bit gradients stay accurate for peaked rows") {
  for (const DType dtype : {f16, bf16}) {
    const Tensor x = normal({64, 256}, device, dtype) * 5;
    expect_like_cpu([](const Tensors& in) { return softmax(in[0], 1); }, {x});
    expect_like_cpu([](const Tensors& in) { return log_softmax(in[0], 1); }, {x});
  }
}

DEVICE_TEST("row ops: large values and masks stay finite") {
  const Tensor x = leaf(floats({60000, 60000, -kInf, -60000}, {1, 4}, device, f16));
  expect_values(softmax(x, 1), {0.5, 0.5, 0, 0});
  const Tensor loss = cross_entropy(x, tensor({0}));
  expect_exact(loss, tensor({std::numbers::ln2}, Shape{}));
  loss.backward();
  expect_values(x.grad(), {-0.5, 0.5, 0, 0});
  expect_values(rms_norm(x.slice(1, 0, 2), floats({1, 2}, {2}, device, f16)), {1, 2});
  expect_values(rms_norm(zeros({2}, {.device = device}), ones({2}, {.device = device})), {0, 0});
  expect_values(softmax(floats({kNan, 1}, {2}, device), 0), {kNan, kNan});
}

DEVICE_TEST("row ops: empty tensors") {
  const Tensor gain = leaf(normal({3}, device));
  sum(rms_norm(normal({0, 3}, device), gain)).backward();
  expect_values(gain.grad(), {0, 0, 0});
  CHECK(softmax(normal({3, 0}, device), 1).shape() == Shape{3, 0});
  expect_values(cross_entropy(normal({0, 3}, device), integers({}, device)), {0});
}

DEVICE_TEST("losses: values, and rows that are left out") {
  const Tensor logits = normal({3, 4}, device);
  for (const Device place : {Device::cpu(), device}) {
    expect_rounded(cross_entropy(logits, integers({1, 2, -100}, place)),
                   cross_entropy(logits.slice(0, 0, 2), tensor({1, 2})));
  }
  expect_values(mse_loss(floats({300, 0, 1, 1}, {4}, device, f16), floats({0, 20, 1, 1}, {4}, device, f16)),
                {22600});
}

DEVICE_TEST("row ops: a confident row keeps the digits of its loss and gradients") {
  const Tensor targets = randint(0, 16, {32, 1});
  const Tensor is_target = (targets == arange(16)).to(f32).to(device);
  const std::vector<Function> functions{
      [](const Tensors& in) { return softmax(in[0], 1); },
      [&](const Tensors& in) { return gather(log_softmax(in[0], 1), 1, targets); },
      [&](const Tensors& in) { return cross_entropy(in[0], targets.squeeze(1)); }};
  for (const double margin : {10, 16, 40}) {
    const Tensor logits = normal({32, 16}, device) + (is_target * margin);
    for (const Function& function : functions) {
      for (const DType dtype : {bf16, f32}) expect_like_cpu(function, {logits.to(dtype)});
    }
  }
  const Tensor sure = leaf(floats({0, -30}, {1, 2}, device));
  const Tensor loss = cross_entropy(sure, tensor({0}));
  loss.backward();
  expect_rounded(cat({loss.reshape({1}), sure.grad().reshape({2})}) * std::exp(30.0),
                 tensor({1.0, -1.0, 1.0}));
}

DEVICE_TEST("row ops: bad arguments are refused") {
  const Tensor x = normal({2, 3}, device);
  EXPECT_FAULT(cross_entropy(x, integers({0, 3}, device)),
               "cross_entropy: targets must be from 0 to 2, but targets[1] is 3");
  EXPECT_ERROR(cross_entropy(x, tensor({-1, 0})), "but targets[0] is -1");
  EXPECT_ERROR(cross_entropy(x, tensor({0})), "cross_entropy: targets must be [n] for logits f32[2,3]");
  EXPECT_ERROR(rms_norm(x, normal({2}, device)), "rms_norm: gain must be [3] for x f32[2,3]");
  EXPECT_ERROR(softmax(x, 2), "softmax: dim must be from -2 to 1");
  EXPECT_ERROR(mse_loss(x, x.select(0, 0)), "mse_loss: shapes must be equal");
}

DEVICE_TEST("cross_entropy: the sum and the terms, with a row left out") {
  const Tensor logits =
      floats({std::log(2.0 / 3), std::log(1.0 / 3), 5, 1, 0, std::log(3.0)}, {3, 2}, device, f64);
  const Tensor targets = integers({1, -100, 0}, device);
  expect_rounded(cross_entropy(logits, targets, {.reduction = Reduction::none}),
                 floats({std::log(3.0), 0, std::log(4.0)}, {3}, device, f64));
  expect_rounded(cross_entropy(logits, targets, {.reduction = Reduction::sum}),
                 scalar(std::log(12.0), {.dtype = f64}));
  expect_values(cross_entropy(logits, integers({-100, -100, -100}, device), {.reduction = Reduction::sum}),
                {0});
  CHECK(
      cross_entropy(logits.slice(0, 0, 0), targets.slice(0, 0, 0), {.reduction = Reduction::none}).shape() ==
      Shape{0});
}

DEVICE_TEST("losses: every reduction has right gradients") {
  const Tensor targets = integers({4, 0, -100, 2}, device);
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    for (const DType dtype : kFloats) {
      expect_right_gradients([&](const Tensors& in) { return cross_entropy(in[0], in[1], {reduction}); },
                             {normal({4, 5}, device, dtype), targets});
      expect_right_gradients([&](const Tensors& in) { return mse_loss(in[0], in[1], {reduction}); },
                             {normal({2, 3}, device, dtype), normal({2, 3}, device, dtype)});
    }
  }
}

DEVICE_TEST("logsumexp: as its formula, along any axis") {
  for_each_seed(20, [&] {
    const Tensor x = any_layout(normal(any_shape(1, 3, 1, 9), device, any_of(kFloats)));
    const auto dim = static_cast<int>(any_between(-x.dim(), x.dim() - 1));
    const bool keepdim = any_bool();
    expect_like_unfused([=](const Tensors& in) { return logsumexp(in[0], dim, keepdim); },
                        [=](const Tensors& in) { return log(sum(exp(in[0]), dim, keepdim)); }, {x});
  });
}

DEVICE_TEST("logsumexp: huge, infinite and no scores") {
  const Tensor x = leaf(floats({1e30, 0, -kInf, -5000, -kInf, -kInf, kInf, 1, kNan, 1}, {5, 2}, device));
  const Tensor y = logsumexp(x, 1);
  expect_exact(y, floats({1e30, -5000, -kInf, kInf, kNan}, {5}, device));
  sum(y).backward();
  expect_values(x.grad().slice(0, 0, 2), {1, 0, 0, 1});
  expect_values(logsumexp(zeros({2, 0}, {.device = device}), 1), {-kInf, -kInf});
  EXPECT_ERROR(logsumexp(integers({1}, device), 0), "logsumexp: the input must be f16, bf16, f32 or f64");
}

}  // namespace
}  // namespace backreel::testing
