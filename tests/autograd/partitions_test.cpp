#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Tensors three_slices(const Tensor& x, int axis, int64_t first_cut, int64_t second_cut) {
  return {x.slice(axis, 0, first_cut), x.slice(axis, first_cut, second_cut), x.slice(axis, second_cut)};
}

DEVICE_TEST("partitions: slices that meet, overlap or leave gaps give the gradient that indexing does") {
  for_each_seed(150, [&] {
    const DType dtype = any_of(kFloats);
    const Tensor values = normal({any_between(1, 4), any_between(1, 4), 6}, device, dtype);
    const auto view = static_cast<int>(any_between(0, 2));
    const auto viewed = [view](const Tensor& x) {
      return Tensors{x, x.permute({2, 0, 1}), x.reshape({2, -1, 3})}[view];
    };
    Tensor x = leaf(values);
    if (element_size(dtype) == 2 && any_bool()) x.set_grad_dtype(f32);
    const Tensor base = viewed(any_bool() ? x : x * 1);
    const Tensor twin = leaf(values.to(f64));
    Tensor total = scalar(0, {.dtype = f64, .device = device});
    const auto use = [&](int axis, int64_t begin, int64_t end) {
      const Tensor part = base.slice(axis, begin, end);
      const Tensor dy = randint(-4, 5, part.shape(), {.device = device}).to(f64);
      total = total + sum((any_bool() ? part : part.clone()).to(f64) * dy) +
              sum(index_select(viewed(twin), axis, arange(begin, end)) * dy);
    };
    const auto axis = static_cast<int>(any_between(0, 2));
    for (int64_t begin = 0, end = 0; end < base.size(axis); begin = end) {
      end = any_between(begin + 1, base.size(axis));
      const int64_t shift = end < base.size(axis) && any_between(0, 5) == 0 ? 1 : 0;
      use(axis, begin + shift, end + shift);
    }
    if (any_between(0, 5) == 0) use(static_cast<int>(any_between(0, 2)), 0, 1);
    total.backward();
    expect_exact(x.grad(), twin.grad());
  });
}

DEVICE_TEST("partitions: as many elements as the base has need not cover it") {
  const Tensor x = leaf(zeros({2, 2}, {.device = device}));
  (sum(x.select(0, 0)) + sum(x.select(1, 1))).backward();
  expect_values(x.grad(), {1, 2, 0, 1});
}

DEVICE_TEST("partitions: a part that gets no gradient is zero, and none leave no gradient") {
  const auto blocked = [](const Tensor& x) {
    return record("blocked", {x}, x, [](const Tensor&) { return Tensor{}; });
  };
  for (int open = 0; open <= 3; ++open) {
    const Tensor x = leaf(ones({2, 3}, {.device = device}));
    Tensors parts = three_slices(x, 1, 1, 2);
    for (int i = 0; i < 3; ++i) parts[i] = i == open ? parts[i] : blocked(parts[i]);
    sum(cat(parts, 1)).backward();
    REQUIRE(x.grad().defined() == (open < 3));
    if (open < 3) expect_exact(x.grad(), (arange(3) == open).to(f32).expand({2, 3}));
  }
}

DEVICE_TEST("partitions: rope writes its gradient in place, and 16 bits take no f32") {
  const Tensor positions = arange(64, {.device = device});
  const Tensor x = leaf(normal({2, 64, 6, 32}, device, bf16));
  Tensor total = scalar(0, {.device = device});
  for (const Tensor& part : three_slices(x, 2, 3, 5)) total = total + sum(rope(part.contiguous(), positions));
  // Rope copies a gradient that is expanded, which here is half of x at most.
  const size_t before = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  total.backward();
  CHECK(memory_stats(device).peak_bytes - before < 1.55 * 2 * x.numel());
  expect_rounded(x.grad(), reference::rope_backward(ones_like(x), x, positions, {}).dx);
}

DEVICE_TEST("partitions: a fused projection has split's bits, also retained, recomputed and captured") {
  for (const int64_t width : {6, 16}) {
    const Tensor positions = arange(9, {.device = device});
    // k and v are used twice, so a gradient that was written in place is then added to.
    const auto attend = [&](const Tensors& qkv) {
      const Tensor v = qkv[2].contiguous();
      return attention(rope(qkv[0], positions), rope(qkv[1], positions), v) + attention(qkv[0], qkv[1], v);
    };
    const Function by_slices = [&](const Tensors& in) { return attend(three_slices(in[0] * 2, 2, 2, 3)); };
    Tensor x = leaf(normal({2, 9, 4, width}, device, bf16));
    const Tensor dy = normal({2, 9, 2, width}, device, bf16);
    const auto gradient_of = [&](const Tensor& y, bool retains = false) {
      y.backward(dy, {.retain_tape = retains});
      Tensor grad = x.grad();
      x.clear_grad();
      return grad;
    };
    const Tensor expected = gradient_of(attend(split(x * 2, {2, 1, 1}, 2)));
    const Tensor y = by_slices({x});
    const Tensor first = gradient_of(y, true);
    gradient_of(y, true).zero_();
    expect_same_bits(first, expected);
    expect_same_bits(gradient_of(y), expected);
    expect_same_bits(gradient_of(checkpoint(by_slices, {x})), expected);
    const Function captured = capture(device, [&](const Tensors&) { return gradient_of(by_slices({x})); });
    for (int call = 0; call < 3; ++call) expect_same_bits(captured({}), expected);
  }
}

}  // namespace
}  // namespace backreel::testing
