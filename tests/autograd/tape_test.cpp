// The numbered tests are the tape's guarantees, as docs/guide/autograd.md numbers them.
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

size_t live_bytes(Device device) { return memory_stats(device).live_bytes; }

Tensor one_two(Device device) { return leaf(floats({1, 2}, {2}, device)); }

// An identity whose backward also runs `spy`.
Tensor observed(const Tensor& x, const std::function<void(const Tensor& grad)>& spy) {
  return record("observed", {x}, x, [spy](const Tensor& grad) {
    spy(grad);
    return Tensors{grad};
  });
}

DEVICE_TEST("tape 1: two tapes on one leaf are independent") {
  const Tensor x = one_two(device);
  int runs = 0;
  const Tensor other = sum(observed(x * x, [&](const Tensor&) { ++runs; }));
  sum(x * 3).backward();
  CHECK(runs == 0);
  expect_values(x.grad(), {3, 3});
  other.backward();
  CHECK(runs == 1);
  expect_values(x.grad(), {5, 7});
}

DEVICE_TEST("tape 2: saved tensors and gradients go as soon as their record has run") {
  constexpr size_t kBytes = 4096;
  const Tensor x = leaf(zeros({kBytes / 4}, {.device = device}));
  const size_t before = live_bytes(device);
  size_t at_last_record = 0;
  Tensor y = observed(x, [&](const Tensor&) { at_last_record = live_bytes(device); });
  for (int i = 0; i < 10; ++i) y = relu(y);
  y = sum(y);
  CHECK(live_bytes(device) >= before + (10 * kBytes));
  y.backward();
  CHECK(at_last_record < before + (2 * kBytes));
}

DEVICE_TEST("tape 2: a second backward throws before any gradient changes") {
  const Tensor x = one_two(device);
  const Tensor w = one_two(device);
  const Tensor carried = x * x;
  sum(carried).backward();
  const Tensor second = sum(carried + w + x);
  EXPECT_ERROR(second.backward(), "Call detach() on what you carry from step to step");
  EXPECT_ERROR(second.backward(), "{.retain_tape = true}");
  expect_values(x.grad(), {2, 4});
  CHECK_FALSE(w.grad().defined());
}

DEVICE_TEST("tape 2: a retained tape runs again") {
  const Tensor x = one_two(device);
  const Tensor loss = sum(x * x);
  loss.backward({.retain_tape = true});
  loss.backward();
  expect_values(x.grad(), {4, 8});
}

CPU_TEST("tape 3: a million records need no recursion [slow]") {
  const Tensor x = leaf(scalar(1));
  const auto chain = [&](const std::function<Tensor(const Tensor&)>& link) {
    Tensor y = x;
    for (int i = 0; i < 1000000; ++i) y = link(y);
    return y;
  };
  chain([](const Tensor& y) { return y + 1; }).backward();
  expect_values(x.grad(), {1});

  // Dropped without a backward, with each closure holding the link before it.
  const size_t before = live_bytes(device);
  const auto holding = [](const Tensor& y) {
    return record("holding", {y}, y.detach().clone(), [y](const Tensor& grad) { return Tensors{grad * y}; });
  };
  CHECK(chain(holding).requires_grad());
  CHECK(live_bytes(device) == before);
}

DEVICE_TEST("tape 4: saving the output makes no cycle") {
  const Tensor x = one_two(device);
  const size_t before = live_bytes(device);
  {
    const Tensor y = exp(x);
    const Tensor custom = record("custom", {x}, y, [y](const Tensor& grad) { return Tensors{grad * y}; });
    CHECK(live_bytes(device) > before);
  }
  CHECK(live_bytes(device) == before);
}

DEVICE_TEST("tape 4: edges keep no data alive") {
  const Tensor x = leaf(zeros({1024}, {.device = device}));
  const size_t before = live_bytes(device);
  const Tensor y = (x + x) * 2 + 1;
  CHECK(live_bytes(device) == before + 4096);
}

DEVICE_TEST("tape 5: changing a saved tensor makes backward throw") {
  const Tensor w = one_two(device);
  const Tensor x = floats({3, 4}, {2}, device);
  const Tensor product = sum(x * w);
  x.slice(0, 1, 2).zero_();
  EXPECT_ERROR(product.backward(), "backward: multiply saved a tensor (f32[2] ");

  const Tensor y = exp(w);
  y.detach().fill_(1);
  EXPECT_ERROR(sum(y).backward(), "modified in place");

  Tensor sizes = tensor({1, 0});
  const Tensor grouped = sum(gmm(w.unsqueeze(0), normal({2, 2, 2}, device), sizes));
  sizes.copy_(tensor({0, 1}));
  EXPECT_ERROR(grouped.backward(), "backward: gmm saved a tensor (i32[2] cpu)");

  const Tensor stale = sum(w * w);
  CHECK_FALSE(w.grad().defined());
  sum(w).backward();
  SGD({w}).step();
  EXPECT_ERROR(stale.backward(), "modified in place");
}

DEVICE_TEST("tape 5: tracked tensors are written only under NoGrad") {
  Tensor x = one_two(device);
  EXPECT_ERROR(x.zero_(), "zero_: a write in place is not recorded");
  EXPECT_ERROR(x.slice(0, 0, 1).fill_(1), "Use NoGrad or detach()");
  EXPECT_ERROR(zeros_like(x).copy_(x),
               "copy_: a write in place is not recorded, so the source must be untracked");
  const NoGrad no_grad;
  expect_values(x.zero_(), {0, 0});
}

DEVICE_TEST("tape 6: gradient buffers are never shared") {
  const Tensor x = one_two(device);
  const Tensor y = one_two(device);
  const Tensor dy = floats({5, 6}, {2}, device);
  (x + y).backward(dy);
  x.grad().zero_();
  expect_values(y.grad(), {5, 6});

  const Tensor held = y.grad();
  (y + y).backward(dy);
  expect_values(y.grad(), {15, 18});
  expect_values(held, {5, 6});
  expect_values(dy, {5, 6});
}

DEVICE_TEST("tape 6: a gradient that nobody holds is adopted") {
  const Tensor x = one_two(device);
  const void* address = nullptr;
  sum(observed(x, [&](const Tensor& grad) { address = grad.raw_data(); }) * 2).backward();
  CHECK(x.grad().raw_data() == address);
}

DEVICE_TEST("tape 6: a rule writes over a gradient only when nobody will read it again") {
  const Tensor x = one_two(device);
  const Tensor w = leaf(floats({3, 4}, {2}, device));
  const Tensor dy = floats({5, 6}, {2}, device);
  (x * w * 2).backward(dy);
  expect_values(x.grad(), {30, 48});
  expect_values(w.grad(), {10, 24});
  (((x * 3) + (w * x.detach())) * 2).backward(dy);
  expect_values(x.grad(), {60, 84});
  expect_values(w.grad(), {20, 48});
  expect_values(dy, {5, 6});
}

DEVICE_TEST("tape 7: one of two outputs may get no gradient") {
  const Tensor x = leaf(floats({1, 2, 3}, {1, 3, 1}, device));
  const Tensor cache = leaf(floats({9}, {1, 1}, device));
  sum(token_shift_cached(x, {.cache = cache}).cache).backward();
  expect_values(x.grad(), {0, 0, 1});
  expect_values(cache.grad(), {0});
  sum(token_shift_cached(x, {.cache = cache}).y).backward();
  expect_values(x.grad(), {0, 0, 0});
  expect_values(cache.grad(), {1});
}

DEVICE_TEST("tape 8: gradients arrive strided, and leaves keep them dense") {
  const Tensor x = leaf(normal({2, 2}, device));
  Shape strides;
  const auto spy = [&](const Tensor& grad) { strides = grad.strides(); };
  sum(observed(x, spy)).backward();
  CHECK(strides == Shape{0, 0});
  CHECK(x.grad().is_contiguous());
  cat({ones_like(x), observed(x, spy)}, 1)
      .backward(arange(8, {.dtype = f32, .device = device}).reshape({2, 4}));
  CHECK(strides == Shape{4, 1});
  expect_values(x.grad(), {3, 4, 7, 8});
}

DEVICE_TEST("tape 9: a float output with no gradient rule throws when reached") {
  const Tensor x = one_two(device);
  const Tensor opaque = record("opaque", {.inputs = {x}, .outputs = {x.detach().clone()}})[0];
  CHECK(opaque.requires_grad());
  EXPECT_ERROR(sum(opaque + x).backward(), "backward: opaque has no gradient rule");
  EXPECT_ERROR(sum(x.to(f8e5m2).to(f32)).backward(), "the cast to f8e5m2 has no gradient rule");
  CHECK_FALSE(x.grad().defined());
  CHECK_FALSE(x.to(i32).requires_grad());
}

DEVICE_TEST("tape 10: what a custom backward returns is checked") {
  const Tensor x = one_two(device);
  const auto returning = [&](const Tensors& grads) {
    sum(record("mine", {x}, x, [grads](const Tensor&) { return grads; })).backward();
  };
  const Tensor good = ones_like(x);
  EXPECT_ERROR(returning({}),
               "backward: mine must return one gradient for each of its 1 inputs, but returned 0");
  EXPECT_ERROR(returning({good, good}), "but returned 2");
  EXPECT_ERROR(returning({good.unsqueeze(0)}),
               "backward: mine must return a gradient like its input 0, which is f32[2]");
  EXPECT_ERROR(returning({good.to(f64)}), "but returned f64[2]");
  if (device.is_cuda()) EXPECT_ERROR(returning({good.to(Device::cpu())}), "but returned f32[2] cpu");
  returning({Tensor{}});
  CHECK_FALSE(x.grad().defined());
  returning({good});
  expect_values(x.grad(), {1, 1});
}

DEVICE_TEST("tape 10: a 16-bit leaf can collect its gradient in f32") {
  Tensor x = leaf(ones({1}, {.dtype = bf16, .device = device}));
  x.set_grad_dtype(f32);
  for (int i = 0; i < 257; ++i) sum(x).backward();
  expect_same_bits(x.grad(), full({1}, 257));
  const auto returning = [&](DType dtype) {
    record("mine", {x}, x, [dtype](const Tensor& grad) { return Tensors{grad.to(dtype)}; }).backward();
  };
  returning(f32);
  expect_values(x.grad(), {258});
  EXPECT_ERROR(returning(f16), "and collects f32, but returned f16[1]");
  EXPECT_ERROR(x.set_grad_dtype(f64), "set_grad_dtype: the dtype must be the tensor's own, or f32");
}

DEVICE_TEST("tape: an op that sums into such a leaf never rounds to 16 bits") {
  const Tensor column = ones({70001, 1}, {.dtype = f16, .device = device});
  const Tensor ids = zeros({70001}, {.dtype = i32});
  const std::vector<std::function<Tensor(const Tensor&)>> uses{
      [&](const Tensor& w) { return column + w; },
      [&](const Tensor& w) { return w * column; },
      [&](const Tensor& w) { return w.expand(column.shape()); },
      [&](const Tensor& w) { return where(column > 0, w, column); },
      [&](const Tensor& w) { return matmul(column, w); },
      [&](const Tensor& w) { return matmul(w, column.transpose(0, 1)); },
      [&](const Tensor& w) { return embedding(ids, w); }};
  for (const auto& use : uses) {
    Tensor w = leaf(ones({1, 1}, {.dtype = f16, .device = device}));
    w.set_grad_dtype(f32);
    sum(use(w)).backward();
    expect_values(w.grad(), {70001});
  }
}

DEVICE_TEST("tape: forty doublings take forty steps") {
  const Tensor x = leaf(scalar(1, {.device = device}));
  Tensor y = x;
  for (int i = 0; i < 40; ++i) y = y + y;
  y.backward();
  expect_values(x.grad(), {0x1p40});
}

DEVICE_TEST("tape: a backward that throws midway changes no gradient") {
  const Tensor x = one_two(device);
  const Tensor w = one_two(device);
  const Tensor failing = observed(x, [](const Tensor&) { throw Error("planted"); });
  EXPECT_ERROR(sum(failing + w).backward(), "planted");
  CHECK_FALSE(w.grad().defined());
  CHECK(is_grad_enabled());
}

DEVICE_TEST("tape: gradients cross devices and dtypes") {
  const Tensor x = leaf(tensor({1.0, 2.0}));
  sum(square(x.to(device).to(bf16))).backward();
  expect_same_bits(x.grad(), tensor({2.0, 4.0}));
  CHECK(x.grad().device().is_cpu());
}

CPU_TEST("tape: NoGrad nests") {
  const Tensor x = one_two(device);
  {
    const NoGrad outer;
    {
      const NoGrad inner;
    }
    CHECK_FALSE((x * 2).requires_grad());
  }
  CHECK((x * 2).requires_grad());
}

CPU_TEST("tape: misuse is refused") {
  const Tensor x = one_two(device);
  EXPECT_ERROR((x * 2).backward(), "backward: without grad_output the result must have one element");
  EXPECT_ERROR((x * 2).backward(ones({3})), "backward: grad_output must have the shape of the result");
  EXPECT_ERROR(sum(x.detach()).backward(), "is not tracked");
  EXPECT_ERROR((x * 2).set_requires_grad(false), "set_requires_grad: the tensor must be a leaf");
  EXPECT_ERROR(tensor({1}).set_requires_grad(),
               "set_requires_grad: the tensor must be f16, bf16, f32 or f64");
  sum(x * x).backward();
  EXPECT_ERROR(sum(x.grad()).backward(), "higher-order gradients are not supported");
}

}  // namespace
}  // namespace backreel::testing
