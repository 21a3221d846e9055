#include "ops/nn/head_plan.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::HeadPlan;
using detail::kernel_override;
using detail::Override;

constexpr std::array kReductions{Reduction::mean, Reduction::sum, Reduction::none};
constexpr int64_t kIgnored = -100;

// Quarters, so that the logits of a narrow head are exact in 16 bits.
Tensor quarters(const Shape& shape, Device device, DType dtype) {
  return (randint(-3, 4, shape).to(dtype) / 4).to(device);
}

// About a quarter are ignored.
Tensor any_targets(int64_t rows, int64_t classes) {
  return where(rand({rows}) < 0.25, kIgnored, randint(0, classes, {rows}));
}

// The logits' gradient is rounded before it is summed, so the error is one of the whole, not of each element.
void expect_near(const Tensor& actual, const Tensor& expected, double roundings = 4) {
  const std::map<DType, double> units{{f16, 0x1p-11}, {bf16, 0x1p-8}, {f32, 0x1p-20}, {f64, 0x1p-46}};
  REQUIRE(actual.shape() == expected.shape());
  CHECK(error_ratio(actual, expected) <= roundings * units.at(actual.dtype()));
}

void expect_like_reference(const Tensor& x_values, const Tensor& weight_values, const Tensor& targets,
                           const LossOptions& options = {}) {
  const Tensor x = leaf(x_values);
  const Tensor weight = leaf(weight_values);
  const Tensor loss = linear_cross_entropy(x, weight, targets, options);
  CHECK(loss.dtype() == (options.reduction == Reduction::none || x.dtype() == f64 ? x.dtype() : f32));
  expect_rounded(loss, reference::linear_cross_entropy(x, weight, targets, options));
  const Tensor dloss = any_layout(rand(loss.shape(), loss.options()) + 1);
  loss.backward(dloss);
  const auto expected = reference::linear_cross_entropy_backward(dloss, x, weight, targets, options);
  expect_near(x.grad(), expected.dx);
  expect_near(weight.grad(), expected.dweight);
}

// The loss and both gradients, where `loss_of` is given x and the weight.
Tensors results_of(const Function& loss_of, const Tensor& x_values, const Tensor& weight_values) {
  const Tensor x = leaf(x_values);
  const Tensor weight = leaf(weight_values);
  const Tensor loss = loss_of({x, weight});
  sum(loss * 3).backward();
  return {loss.detach(), x.grad(), weight.grad()};
}

void expect_same_results(const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < expected.size(); ++i) expect_same_bits(actual.at(i), expected[i]);
}

Function head_for(const Tensor& targets, Reduction reduction = Reduction::mean) {
  return [=](const Tensors& in) { return linear_cross_entropy(in[0], in[1], targets, {reduction}); };
}

DEVICE_TEST("linear_cross_entropy: a case worked by hand, which the reference matches") {
  // The logits of row 0 are 0 and log 3, so its probabilities are 1/4 and 3/4.
  const Tensor x = floats({1, 2, 5, 7}, {2, 2}, device, f64);
  const Tensor weight = floats({2, -1, std::log(3.0), 0}, {2, 2}, device, f64);
  const Tensor targets = tensor({int64_t{0}, kIgnored});
  const auto grads = reference::linear_cross_entropy_backward(scalar(3), x, weight, targets);
  const Tensors by_reference{reference::linear_cross_entropy(x, weight, targets), grads.dx, grads.dweight};
  for (const Tensors& results : {results_of(head_for(targets), x, weight), by_reference}) {
    expect_rounded(results[0], floats({std::log(4.0)}, {}, device, f64));
    expect_rounded(results[1], floats({std::log(3.0) - 2, 1, 0, 0}, {2, 2}, device, f64) * 2.25);
    expect_rounded(results[2], floats({-1, -2, 1, 2}, {2, 2}, device, f64) * 2.25);
  }
}

DEVICE_TEST("linear_cross_entropy: any shapes, strides, float types and chunks are as the reference") {
  for_each_seed(48, [&] {
    const int64_t rows = any_of(std::array<int64_t, 4>{0, 6, 7, 20});
    const int64_t width = any_of(std::array<int64_t, 4>{0, 5, 8, 19});
    const int64_t classes = any_of(std::array<int64_t, 5>{1, 7, 8, 131, 264});
    const DType dtype = any_of(kFloats);
    const Override chunks(kernel_override.split, std::optional(any_bool()));
    const LossOptions options{any_of(kReductions)};
    INFO(rows, " x ", width, " x ", classes, " in ", dtype);
    with_each_kernel_choice([&] {
      expect_like_reference(any_layout(quarters({rows, width}, device, dtype)),
                            any_layout(quarters({classes, width}, device, dtype)),
                            any_index_form(any_targets(rows, classes), device), options);
    });
  });
}

// On a GPU the longest rows do not fit in shared memory.
DEVICE_TEST("linear_cross_entropy: one row or a few, of many classes") {
  for (const DType dtype : {bf16, f16}) {
    for (const int64_t classes : {4000, 50257, 120008}) {
      const Tensor weight = quarters({classes, 2}, device, dtype);
      expect_like_reference(quarters({3, 2}, device, dtype), weight,
                            tensor({int64_t{0}, kIgnored, classes - 1}));
      expect_like_reference(ones({1, 2}, weight.options()), weight, tensor({classes / 2}));
    }
  }
}

DEVICE_TEST("linear_cross_entropy: gradients, with the weight tied to an embedding") {
  const Override chunks(kernel_override.split, std::optional(true));
  const Tensor ids = tensor({4, 0, 0, 2, 1, 3, 4});
  const Tensor targets = tensor({0, 0, 2, -100, 3, 4, 1});
  for (const Reduction reduction : kReductions) {
    const auto tied = [&](const Tensors& in) {
      const Tensor x = embedding(ids, in[1]) * in[0];
      return linear_cross_entropy(x, in[1], targets, {reduction}) * sum(x);
    };
    expect_right_gradients(tied, {normal({7, 3}, device), normal({5, 3}, device)});
  }
}

DEVICE_TEST("linear_cross_entropy: an ignored row adds nothing, even if it holds NaN") {
  for (const DType dtype : kFloats) {
    const Tensor x = normal({5, 8}, device, dtype);
    const Tensor weight = normal({11, 8}, device, dtype);
    const Tensor targets = integers({3, kIgnored, 10, 0, kIgnored}, device);
    const Tensor spoilt = where((targets < 0).unsqueeze(1), kNan, x);
    for (const Reduction reduction : kReductions) {
      with_each_kernel_choice([&] {
        const Function head = head_for(targets, reduction);
        expect_same_results(results_of(head, spoilt, weight), results_of(head, x, weight));
        const Function of_no_rows = head_for(zeros_like(targets) + kIgnored, reduction);
        for (const Tensor& result : results_of(of_no_rows, spoilt, weight)) {
          expect_exact(result, zeros_like(result));
        }
      });
    }
    CHECK(std::isnan(linear_cross_entropy(spoilt, weight, zeros_like(targets)).item<double>()));
  }
}

DEVICE_TEST("linear_cross_entropy: extreme logits give what cross_entropy gives") {
  const std::vector<std::vector<double>> cases{
      {12, 0, -1},   {0, 12, 12},   {12, 12, 0},           {3e4, -3e4, 0}, {-3e4, 3e4, 0}, {-3e4, -3e4, -3e4},
      {1, -kInf, 2}, {-kInf, 1, 2}, {-kInf, -kInf, -kInf}, {1, kInf, 2},   {1, kNan, 2},   {kNan, 1, 2}};
  const Tensor target = tensor({0});
  const Function composed = [&](const Tensors& in) { return cross_entropy(linear(in[0], in[1]), target); };
  for (const DType dtype : kFloats) {
    for (const std::vector<double>& logits : cases) {
      const Tensor weight = floats(logits, {3, 1}, device, dtype);
      const Tensor x = ones({1, 1}, weight.options());
      INFO(weight);
      const Tensors expected = results_of(composed, x.to(f64), weight.to(f64));
      with_each_kernel_choice([&] {
        const Tensors actual = results_of(head_for(target), x, weight);
        // By ratio, since the loss and gradients of a confident row are tiny.
        const Tolerance relative{.rtol = 0.01, .atol = 1e-7, .equal_nan = true};
        CHECK_NOTHROW(assert_close(actual[0], expected[0], relative));
        CHECK_NOTHROW(assert_close(actual[2], expected[2], relative));
      });
    }
  }
}

DEVICE_TEST("linear_cross_entropy: f16 keeps probabilities that are subnormal in it") {
  // Every class but the target has a probability of 1.1e-7, which f16 would round to 2^-23.
  const Tensor x = full({300, 1}, 4096, {.dtype = f16, .device = device});
  const Tensor weight = floats({0x1p-8, 0, 0, 0, 0, 0, 0, 0}, {8, 1}, device, f16);
  const Tensor targets = zeros({300}, {.dtype = i64});
  const auto expected = reference::linear_cross_entropy_backward(scalar(3), x, weight, targets);
  with_each_kernel(device,
                   [&] { expect_near(results_of(head_for(targets), x, weight)[2], expected.dweight); });
}

DEVICE_TEST("linear_cross_entropy: the same bits under NoGrad, frozen, retained, checkpointed and captured") {
  const Override chunks(kernel_override.split, std::optional(true));
  for (const DType dtype : {f32, f16}) {
    for (const Reduction reduction : kReductions) {
      const Tensor x = leaf(normal({8, 8}, device, dtype));
      const Tensor weight = leaf(normal({21, 8}, device, dtype));
      const Function head = head_for(any_targets(8, 21).to(device), reduction);
      const Tensors expected = results_of(head, x, weight);
      const auto expect_gradients = [&](const std::function<void()>& pass) {
        for (int repeat = 0; repeat < 3; ++repeat) {
          pass();
          expect_same_results({expected[0], x.grad(), weight.grad()}, expected);
          for (Tensor input : {x, weight}) input.clear_grad();
        }
      };
      expect_gradients([&] { sum(checkpoint(head, {x, weight}) * 3).backward(); });
      const Tensor retained = sum(head({x, weight}) * 3);
      expect_gradients([&] { retained.backward({.retain_tape = true}); });

      const Tensor from_outside = sum(head({x, weight}) * 3);
      for (const bool is_whole : {true, false}) {
        const MultiFunction step = capture(
            device, MultiFunction([&](const Tensors& /*inputs*/) {
              (is_whole ? sum(head({x, weight}) * 3) : from_outside).backward({.retain_tape = !is_whole});
              return Tensors{};
            }));
        expect_gradients([&] { step({}); });
      }

      sum(head({x, weight.detach()}) * 3).backward();
      sum(head({x.detach(), weight}) * 3).backward();
      const NoGrad no_grad;
      expect_same_results({head({x, weight}), x.grad(), weight.grad()}, expected);
    }
  }
}

// A GPU's peak has cuBLAS's workspace.
CPU_TEST("linear_cross_entropy: holds a chunk of logits, and the weight's gradient once or not at all") {
  const Override chunks(kernel_override.split, std::optional(true));
  const Tensor table = leaf(normal({2048, 64}, device));
  const Tensor ids = randint(0, 2048, {64});
  const auto tables_used_by = [&](const std::function<void()>& step) {
    const size_t before = memory_stats(device).live_bytes;
    reset_peak_memory(device);
    step();
    return static_cast<double>(memory_stats(device).peak_bytes - before) / (4.0 * 2048 * 64);
  };
  const Tensor x = leaf(normal({64, 64}, device));
  CHECK(tables_used_by([&] { linear_cross_entropy(x, table.detach(), ids).backward(); }) < 0.5);
  CHECK(tables_used_by([&] { linear_cross_entropy(embedding(ids, table), table, ids).backward(); }) < 1.5);
  const NoGrad no_grad;
  CHECK(tables_used_by([&] { linear_cross_entropy(x, table, ids); }) < 0.5);
}

CPU_TEST("linear_cross_entropy: chunks are even and bounded, and only tensor cores get padded classes") {
  const auto plan = [](int64_t rows, int64_t classes, DType dtype, bool is_on_gpu) {
    const HeadPlan chosen = HeadPlan::of(rows, classes, dtype, is_on_gpu, {});
    return Shape{chosen.chunk_rows, chosen.padded_classes};
  };
  CHECK(plan(1 << 20, 50257, bf16, true) == Shape{4096, 50304});
  CHECK(plan(4097, 32008, f16, true) == Shape{1152, 32008});
  CHECK(plan(1100, 50257, f32, true) == Shape{640, 50257});
  CHECK(plan(1 << 20, 50257, bf16, false) == Shape{512, 50257});
  CHECK(plan(9000, 100, f32, false) == Shape{9000, 100});
}

DEVICE_TEST("linear_cross_entropy: bad arguments are refused") {
  const Override chunks(kernel_override.split, std::optional(true));
  const Tensor x = normal({5, 3}, device, bf16);
  const Tensor weight = normal({7, 3}, device, bf16);
  const Tensor targets = integers({0, 1, 2, 3, 4}, device);
  // Class 7 lies in the padding.
  with_each_kernel_choice([&] {
    EXPECT_FAULT(linear_cross_entropy(x, weight, targets + 3),
                 "linear_cross_entropy: targets must be from 0 to 6, but targets[4] is 7");
  });
  EXPECT_ERROR(linear_cross_entropy(x, weight.transpose(0, 1), targets),
               "linear_cross_entropy: x must be [n, width] and the weight [classes, width], but they are");
  EXPECT_ERROR(linear_cross_entropy(x.unsqueeze(0), weight, targets), "x must be [n, width]");
  EXPECT_ERROR(linear_cross_entropy(x, weight.to(f32), targets), "x and the weight must have one dtype");
  EXPECT_ERROR(linear_cross_entropy(x, weight, targets.slice(0, 1)), "targets must be [n] for x bf16[5,3]");
  EXPECT_ERROR(linear_cross_entropy(x, weight, targets.to(f32)), "targets must be i32 or i64");
  EXPECT_ERROR(linear_cross_entropy(x, weight.slice(0, 0, 0), targets), "there is nothing to index");
}

DEVICE_TEST("linear_cross_entropy: several whole chunks equal the composed ops [slow]") {
  const int64_t rows = device.is_cpu() ? 700 : 9001;
  for (const int64_t classes : {49155, device.is_cpu() ? 32000 : 151936}) {
    const Tensor x = normal({rows, 64}, device, bf16);
    const Tensor weight = normal({classes, 64}, device, bf16) / 4;
    const Tensor targets = any_targets(rows, classes);
    const Function composed = [&](const Tensors& in) { return cross_entropy(linear(in[0], in[1]), targets); };
    const Tensors expected = results_of(composed, x, weight);
    const Tensors actual = results_of(head_for(targets), x, weight);
    for (size_t i = 0; i < actual.size(); ++i) expect_near(actual[i], expected[i], i == 0 ? 16 : 4);
    expect_same_results(results_of(head_for(targets), x, weight), actual);
  }
}

}  // namespace
}  // namespace backreel::testing
