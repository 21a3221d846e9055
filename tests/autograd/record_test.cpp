#include "autograd/accumulated_grad.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("record: the short form replaces the output's history") {
  const Tensor x = leaf(floats({0.4, 1.7}, {2}, device));
  const Tensor straight_through =
      record("round", {x}, x * 0, [](const Tensor& grad) { return Tensors{grad}; });
  sum(straight_through).backward();
  expect_values(x.grad(), {1, 1});
  CHECK_FALSE(record("round", {x.detach()}, x * 0, {}).requires_grad());
}

DEVICE_TEST("record: the short form notices a write to what its closure may hold") {
  const Tensor x = leaf(floats({1, 2}, {2}, device));
  Tensor scale = floats({3, 4}, {2}, device);
  const Tensor y = record("scale", {x, scale}, x * scale,
                          [scale](const Tensor& grad) { return Tensors{grad * scale, {}}; });
  scale.zero_();
  EXPECT_ERROR(sum(y).backward(), "backward: scale saved a tensor");
}

DEVICE_TEST("record: the general form has saved tensors, several outputs and needs") {
  const Tensor a = leaf(floats({1, 2}, {2}, device));
  const Tensor b = floats({3, 4}, {2}, device);
  const auto backward = [](const BackwardContext& context) -> Tensors {
    CHECK_FALSE(is_grad_enabled());
    CHECK(context.needs(0));
    CHECK_FALSE(context.needs(1));
    CHECK(context.grad_dtype(0) == f32);
    CHECK(context.shape(0) == Shape{2});
    EXPECT_ERROR(context.shape(1), "backward: both asked for the shape of input 1, which needs no gradient");
    CHECK_FALSE(context.grad(0).defined());
    EXPECT_ERROR(context.saved(1), "backward: both asked for saved tensor 1, but recorded 1");
    return {context.grad(1) * context.saved(0), {}};
  };
  const Tensors outputs = record(
      "both", {.inputs = {a, b}, .outputs = {a + b, a * b, argmax(a)}, .saved = {b}, .backward = backward});
  CHECK_FALSE(outputs[2].requires_grad());
  sum(outputs[1]).backward();
  expect_values(a.grad(), {3, 4});
  EXPECT_ERROR(record("mine", {a}, Tensor{}, {}), "record: every output of mine must hold a tensor");
}

DEVICE_TEST("record: a saved result that is no input does not keep its history alive") {
  const Tensor x = leaf(zeros({1024}, {.device = device}));
  const size_t before = memory_stats(device).live_bytes;
  const Tensor y = record("mine", {.inputs = {x}, .outputs = {x}, .saved = {sin(sin(x))}})[0];
  CHECK(memory_stats(device).live_bytes == before + 4096);
}

// An identity whose backward does the accumulating itself, and shows what it took.
Tensor accumulating(const Tensor& x, Tensor& taken) {
  const auto backward = [&taken](const BackwardContext& context) -> Tensors {
    CHECK_FALSE(detail::take_accumulated_grad(context, 1).defined());
    taken = detail::take_accumulated_grad(context, 0);
    CHECK_FALSE(detail::take_accumulated_grad(context, 0).defined());
    return {taken.defined() ? taken + context.grad() : context.grad(), {}};
  };
  return record("accumulating", {.inputs = {x, x.detach()}, .outputs = {x}, .backward = backward})[0];
}

DEVICE_TEST("take_accumulated_grad: returns what later consumers sent, once") {
  const Tensor x = leaf(floats({1, 2}, {2}, device));
  Tensor taken;
  const Tensor first = accumulating(x, taken);
  sum(first + x * 3 + x * 4).backward();
  expect_values(taken, {7, 7});
  CHECK(detail::is_reusable(taken));
  expect_values(x.grad(), {8, 8});

  sum(accumulating(x, taken)).backward();
  CHECK_FALSE(taken.defined());
  expect_values(x.grad(), {9, 9});
}

DEVICE_TEST("take_accumulated_grad: a gradient that the caller also holds is not reusable") {
  const Tensor x = leaf(floats({1, 2}, {2}, device));
  const Tensor dy = floats({5, 6}, {2}, device);
  Tensor taken;
  (accumulating(x, taken) + x).backward(dy);
  expect_values(taken, {5, 6});
  CHECK_FALSE(detail::is_reusable(taken));
  expect_values(x.grad(), {10, 12});
}

DEVICE_TEST("take_accumulated_grad: leaves a strided or widened sum in the pass") {
  Tensor taken;
  const Tensor x = leaf(floats({1, 2}, {2}, device));
  sum(accumulating(x, taken) + x).backward();
  CHECK_FALSE(taken.defined());
  expect_values(x.grad(), {2, 2});

  Tensor narrow = leaf(floats({1, 2}, {2}, device, bf16));
  narrow.set_grad_dtype(f32);
  const Tensor first = accumulating(narrow, taken);
  sum(first + narrow * 3).backward();
  CHECK_FALSE(taken.defined());
  expect_values(narrow.grad(), {4, 4});
}

CPU_TEST("print_tape: lists ops, shapes and saved bytes, oldest first") {
  const Tensor x = leaf(ones({2, 3}));
  std::ostringstream text;
  print_tape(text, sum(exp(x) + x));
  CHECK(text.str() ==
        "#  op    inputs  outputs       saved bytes\n"
        "0  leaf          f32[2,3] cpu  0\n"
        "1  exp   #0      f32[2,3] cpu  24\n"
        "2  add   #1 #0   f32[2,3] cpu  0\n"
        "3  sum   #2      f32[] cpu     0\n");
}

CPU_TEST("write_tape_graphviz: writes edges, and escapes names") {
  const Tensor x = leaf(ones({2}));
  std::ostringstream text;
  write_tape_graphviz(text, record("my \"op\"", {exp(x)}, x, {}));
  CHECK(text.str() == R"(digraph tape {
  node [shape=box];
  r0 [label="leaf\nf32[2] cpu"];
  r1 [label="exp\nf32[2] cpu\nsaved 8 bytes"];
  r0 -> r1;
  r2 [label="my \"op\"\nf32[2] cpu"];
  r1 -> r2;
}
)");
}

}  // namespace
}  // namespace backreel::testing
