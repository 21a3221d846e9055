#include <barrier>
#include <future>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// From here on, adding 1 in the dtype changes nothing.
double stall_of(DType dtype) { return dtype == bf16 ? 256 : 2048; }

size_t peak_bytes_of(Device device, const std::function<void()>& work) {
  const size_t before = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  work();
  return memory_stats(device).peak_bytes - before;
}

DEVICE_TEST("gradient sums: 600 passes add up in a 16-bit leaf, read or not, and captured or not") {
  for (const DType dtype : {bf16, f16}) {
    for (const int way : {0, 1, 2, 3}) {
      const Tensor w = leaf(ones({3}, {.dtype = dtype, .device = device}));
      const double step = dtype == bf16 ? 1 : 1.0625;
      Function pass = [&](const Tensors&) {
        sum(w * step).backward();
        return Tensor{};
      };
      if (way >= 2) pass = capture(device, pass);
      for (int i = 1; i <= 600; ++i) {
        pass({});
        if (way % 2 == 1 && i % 7 < 3) expect_same_bits(w.grad(), full({3}, i * step, w.options()));
      }
      expect_same_bits(w.grad(), full({3}, 600 * step, w.options()));
    }
  }
}

DEVICE_TEST("gradient sums: many uses in one pass add up in f32, at a leaf and at a result") {
  const std::vector<Function> uses{
      [](const Tensors& in) { return in[0] * 1; },
      [](const Tensors& in) { return in[0] * ones_like(in[0]); },
      [](const Tensors& in) { return in[0].transpose(0, 1).select(0, 0); },
      [](const Tensors& in) { return matmul(in[0], ones_like(in[0])); },
      [](const Tensors& in) { return embedding(tensor({0}), in[0]); },
      [](const Tensors& in) { return max(in[0], 1).values; },
      [](const Tensors& in) { return in[0].to(f32); },
      [](const Tensors& in) { return Routing(tensor({0}, {1, 1}), 1).dispatch(in[0]); }};
  for (const DType dtype : {bf16, f16}) {
    for (const Function& use : uses) {
      for (const bool is_leaf : {true, false}) {
        const Tensor w = leaf(ones({1, 1}, {.dtype = dtype, .device = device}));
        const Tensor x = is_leaf ? w : w * 1;
        Tensor total = scalar(0, {.device = device});
        for (int i = 0; i < 8; ++i) total = total + sum(use({x}));
        // The last use is the first to send its gradient.
        (total + (sum(use({x})) * stall_of(dtype))).backward();
        expect_same_bits(w.grad(), full({1, 1}, stall_of(dtype) + 8, w.options()));
      }
    }
  }
}

DEVICE_TEST("gradient sums: one or two terms take no f32") {
  constexpr size_t kBytes = 8192;
  const Tensor dy = ones({kBytes / 2}, {.dtype = bf16, .device = device});
  Tensor w = leaf(ones_like(dy));
  const size_t before = memory_stats(device).live_bytes;
  for (int pass = 0; pass < 2; ++pass) {
    CHECK(peak_bytes_of(device, [&] { w.backward(dy); }) <= kBytes);
    CHECK(memory_stats(device).live_bytes == before + kBytes);
  }
  w.clear_grad();
  const Tensor twice = w + w;
  CHECK(peak_bytes_of(device, [&] { twice.backward(dy); }) == kBytes);
}

DEVICE_TEST("gradient sums: a lookup adds to a 16-bit gradient in place") {
  const Tensor w = leaf(floats({1, 0, 0, 1, 1, 0}, {3, 2}, device, bf16));
  const Tensor largest = sum(max(w, 1).values);
  (largest + sum(w * 2)).backward();
  expect_values(w.grad(), {3, 2, 2, 3, 3, 2});

  const Tensor table = leaf(ones({512, 64}, {.dtype = bf16, .device = device}));
  const Tensor looked_up = sum(embedding(tensor({3, 0, 3}), table));
  const Tensor total = looked_up + sum(table * 2);
  CHECK(peak_bytes_of(device, [&] { total.backward(); }) < 1.5 * 2 * table.numel());
  expect_values(table.grad().slice(0, 0, 5).select(1, 63), {3, 2, 2, 4, 2});
}

DEVICE_TEST("gradient sums: a write to a gradient kept in f32 counts, and other elements keep their digits") {
  Tensor w = leaf(ones({2}, {.dtype = bf16, .device = device}));
  const auto add = [&](double value) { w.backward(full({2}, value, w.options())); };
  for (const double value : {128, 128, 1}) add(value);
  const Tensor held = w.grad();
  held.select(0, 0).fill_(5);
  add(1);
  expect_values(w.grad(), {6, 258});
  expect_values(held, {5, 256});
  add(1);
  w.set_grad_dtype(f32);
  expect_values(w.grad(), {7, 259});
  w.set_grad_dtype(bf16);
  w.set_grad(ones_like(w));
  add(1);
  expect_values(w.grad(), {2, 2});
}

DEVICE_TEST("gradient sums: parts of one tensor are added into one gradient") {
  using Part = Tensor (*)(const Tensor& x, int64_t t);
  const std::vector<Part> parts{
      [](const Tensor& x, int64_t t) { return x.select(1, t); },
      [](const Tensor& x, int64_t t) { return x.slice(1, t, t + 3); },
      [](const Tensor& x, int64_t t) { return x.transpose(0, 1).select(0, t); },
      [](const Tensor& x, int64_t t) { return x.select(0, t % 2).select(0, t); },
      [](const Tensor& x, int64_t t) {
        return x.slice(1, 1).reshape({2, -1}).slice(1, t, t + 9).unsqueeze(0);
      },
      [](const Tensor& x, int64_t t) { return x.permute({2, 0, 1}).reshape({-1}).select(0, t); },
      [](const Tensor& x, int64_t t) { return index_select(x, 1, tensor({t, int64_t{0}, t})); },
      [](const Tensor& x, int64_t t) { return topk(x * t + x, 2).values + max(x, 2, true).values; }};
  for (const Part part : parts) {
    const auto all_parts = [part](const Tensors& in) {
      Tensors taken{in[0].reshape({-1})};
      for (int64_t t = 0; t < 5; ++t) taken.push_back(part(in[0], t).reshape({-1}));
      return cat(taken);
    };
    expect_right_gradients(all_parts, {any_layout(normal({2, 5, 4}, device))});
  }

  // A gradient of the whole for each part would need a second block.
  constexpr size_t kBytes = size_t{1} << 20U;
  for (const size_t which : {0, 1, 2, 3, 6}) {
    const Tensor x = leaf(zeros({2, 2048, kBytes / 16384}, {.device = device}));
    Tensor total = scalar(0, {.device = device});
    for (int64_t t = 0; t < 8; ++t) total = total + sum(parts[which](x, t));
    CHECK(peak_bytes_of(device, [&] { total.backward(); }) < kBytes * 1.1);
  }
}

DEVICE_TEST("tape: of two threads that would free one trunk, one succeeds and the other throws") {
  for (int round = 0; round < 40; ++round) {
    const Tensor x = leaf(scalar(1, {.device = device}));
    Tensor trunk = x;
    for (int i = 0; i < 200; ++i) trunk = trunk * ones_like(x);
    // A pass that retains the tape may also come first, or overlap the other entirely.
    const bool one_retains = round % 2 == 1;
    std::barrier start(2);
    const auto pass = [&](double scale, bool retains) {
      const Tensor head = trunk * scale;
      start.arrive_and_wait();
      const std::string error = error_from([&] { head.backward({.retain_tape = retains}); });
      return error.find("has already run and freed") == std::string::npos ? scale : 0;
    };
    std::future<double> other = std::async(std::launch::async, pass, 1, one_retains);
    const double own = pass(2, false);
    const double total = own + other.get();
    CHECK((one_retains ? total >= 2 : total == 1 || total == 2));
    expect_values(x.grad(), {total});
  }
}

CPU_TEST("tape: a pass leaves alone what a retaining one still needs") {
  const Tensor x = leaf(scalar(3));
  const Tensor trunk = x * x;
  const Tensor head = record("interrupted", {trunk}, trunk, [&](const Tensor& dy) {
    std::async(std::launch::async, [&] { trunk.backward(); }).get();
    return dy;
  });
  head.backward({.retain_tape = true});
  expect_values(x.grad(), {12});
  EXPECT_ERROR(trunk.backward(), "has already run and freed the record of multiply");
}

CPU_TEST("tape: a pass that throws leaves runnable the records that it did not reach") {
  const Tensor x = leaf(scalar(3));
  const Tensor trunk = x * x;
  const Tensor head =
      record("failing", {trunk}, trunk, [](const Tensor&) -> Tensor { throw Error("planted"); });
  EXPECT_ERROR(head.backward(), "planted");
  trunk.backward();
  expect_values(x.grad(), {6});
}

}  // namespace
}  // namespace backreel::testing
