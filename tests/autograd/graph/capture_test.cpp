#include <atomic>
#include <future>
#include <optional>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// A layer with dropout, and its optimizer.
struct Learner {
  Learner(Device device, DType dtype) : w(leaf(normal({8, 8}, device, dtype))), optimizer({w}, {.lr = 0.1}) {}

  Tensor loss(const Tensor& x) const {
    const Function layer = [this](const Tensors& in) {
      const Tensor keep = rand(in[0].shape(), {.device = w.device()}) < 0.5;
      return tanh(matmul(where(keep, in[0], 0), w));
    };
    return mean(square(checkpoint(layer, {layer({x})}) - 1));
  }

  Tensor w;
  AdamW optimizer;
};

// Runs a training script twice from one seed, the second time with the function that it passes to `wrap`
// captured.
using Wrap = std::function<Function(const Function&)>;
void expect_same_when_captured(Device device,
                               const std::function<void(Learner&, const Wrap&, Tensors&)>& script) {
  for (const DType dtype : {f32, bf16}) {
    std::array<Tensors, 2> seen;
    for (const bool captured : {false, true}) {
      manual_seed(3);
      Learner learner(device, dtype);
      Tensors& results = seen[captured ? 1 : 0];
      script(learner, [&](const Function& f) { return captured ? capture(device, f) : f; }, results);
      results.insert(results.end(), {learner.w, rand({3})});
    }
    REQUIRE(seen[0].size() == seen[1].size());
    for (size_t i = 0; i < seen[0].size(); ++i) expect_same_bits(seen[1][i], seen[0][i]);
  }
}

Tensor batch_for(const Learner& learner, int64_t rows = 4) {
  return normal({rows, 8}, learner.w.device(), learner.w.dtype());
}

DEVICE_TEST(
    "capture: inputs, rates, step counts and random numbers take effect on each of a hundred replays") {
  expect_same_when_captured(device, [](Learner& learner, const Wrap& wrap, Tensors& results) {
    const Function step = wrap([&](const Tensors& in) {
      const Tensor loss = learner.loss(in[0]);
      loss.backward();
      clip_grad_norm({learner.w}, 0.5);
      learner.optimizer.step();
      learner.optimizer.zero_grad();
      return loss;
    });
    for (int i = 0; i < 100; ++i) {
      learner.optimizer.set_lr(0.1 / (i + 1));
      if (i == 50) manual_seed(9);
      results.push_back(step({batch_for(learner)}));
    }
  });
}

DEVICE_TEST("capture: mixes with eager steps, other shapes, and gradients left from before") {
  expect_same_when_captured(device, [](Learner& learner, const Wrap& wrap, Tensors& results) {
    const Function eager = [&](const Tensors& in) {
      learner.loss(in[0]).backward();
      learner.optimizer.step();
      learner.optimizer.zero_grad();
      return Tensor{};
    };
    const Function step = wrap(eager);
    for (int i = 0; i < 40; ++i) {
      if (i % 4 == 1) learner.loss(batch_for(learner)).backward();
      CHECK_FALSE((i % 5 == 3 ? eager : step)({batch_for(learner, i < 20 ? 1 + (i % 2) : i % 11)}).defined());
      CHECK_FALSE(learner.w.grad().defined());
      results.push_back(learner.w.detach().clone());
    }
  });
}

DEVICE_TEST("capture: gradients accumulate over replays, with the update in a graph of its own") {
  expect_same_when_captured(device, [](Learner& learner, const Wrap& wrap, Tensors& results) {
    const Function accumulate = wrap([&](const Tensors& in) {
      learner.loss(in[0]).backward();
      return Tensor{};
    });
    const Function update = wrap([&](const Tensors&) {
      learner.optimizer.step();
      return Tensor{};
    });
    for (int i = 0; i < 12; ++i) {
      accumulate({batch_for(learner)});
      results.push_back(learner.w.grad());
      if (i % 4 != 3) continue;
      update({});
      learner.optimizer.zero_grad();
    }
  });
}

DEVICE_TEST("capture: a gradient that the caller holds outlasts the next replay") {
  Tensor w = leaf(ones({1}, {.device = device}));
  const Function differentiate = capture(device, [&](const Tensors& in) {
    w.clear_grad();
    sum(w * in[0]).backward();
    return Tensor{};
  });
  Tensors grads;
  for (const double value : {2, 5, 7}) {
    differentiate({floats({value}, {1}, device)});
    grads.push_back(w.grad());
  }
  expect_values(cat(grads, 0), {2, 5, 7});
}

DEVICE_TEST("capture: follows a parameter that is frozen, thawed, or given another gradient dtype") {
  Tensor w = ones({4}, {.dtype = bf16, .device = device});
  const Tensor other = leaf(ones_like(w));
  int calls = 0;
  const Function differentiate = capture(device, [&](const Tensors&) {
    ++calls;
    sum(w.reshape({2, 2}) * 2 + other.reshape({2, 2})).backward();
    other.detach().zero_();
    return Tensor{};
  });
  for (int round = 0; round < 8; ++round) {
    const DType dtype = round / 2 % 2 == 0 ? bf16 : f32;
    w.set_requires_grad(round % 2 == 1).set_grad_dtype(dtype);
    differentiate({});
    differentiate({});
    REQUIRE(w.grad().defined() == w.requires_grad());
    if (w.requires_grad()) expect_same_bits(w.grad(), full({4}, 4, {.dtype = dtype, .device = device}));
    for (Tensor parameter : {w, other}) parameter.clear_grad();
  }
  // Frozen, in bf16 and in f32; each with and without earlier gradients.
  if (device.is_cuda()) CHECK(calls == 6);
}

GPU_TEST("capture: a function that makes a leaf of its own is captured once") {
  int calls = 0;
  const Function slope = capture(device, [&](const Tensors& in) {
    ++calls;
    const Tensor x = leaf(in[0]);
    sum(x * x).backward();
    return x.grad();
  });
  for (const double value : {1, 2, 3}) expect_values(slope({floats({value}, {1}, device)}), {2 * value});
  CHECK(calls == 1);
}

GPU_TEST("capture: refuses an expanded input that it would write to, before it has run") {
  Tensor count = zeros({1}, {.device = device});
  const Function step = capture(device, Function([&](const Tensors& in) {
                                  count.copy_(count + 1);
                                  return Tensor(in[0]).zero_();
                                }));
  EXPECT_ERROR(step({ones({1}, {.device = device}).expand({2})}), "is expanded or may overlap itself");
  expect_values(count, {0});
}

GPU_TEST("capture: refuses a written input that overlaps another tensor, and takes slices that do not") {
  const Tensor buffer = floats({1, 2, 3, 4, 5}, {5}, device);
  const auto at = [&](int64_t i) { return buffer.slice(0, i, i + 1); };
  const Function bump = capture(device, [&](Tensors in) {
    in[0].copy_(in[0] + at(3));
    return at(4).copy_(in[1]);
  });
  bump({at(0), at(1)});
  expect_values(bump({at(2), at(3)}), {4});
  for (const Tensors& inputs : {Tensors{at(0), at(0)}, Tensors{at(3), at(0)}, Tensors{at(4), at(0)}}) {
    EXPECT_ERROR(bump(inputs), "capture: inputs are copied, but input 0 (f32[1] cuda:0) overlaps another");
  }
  EXPECT_ERROR(bump({at(0), at(4)}), "capture: inputs are copied, but input 1");
  expect_values(buffer, {5, 2, 7, 4, 4});
}

DEVICE_TEST("capture: decodes with a cache that is written in place, closed over or passed in") {
  const Tensor x = normal({2, 6, 8}, device);
  Tensor closed_over = zeros({2, 8}, {.device = device});
  const MultiFunction decode = capture(device, [&](Tensors in) {
    const Shifted first = token_shift_cached(in[0], {.cache = closed_over});
    const Shifted second = token_shift_cached(in[0], {.cache = in[1]});
    closed_over.copy_(first.cache);
    in[1].copy_(second.cache);
    return Tensors{first.y, second.y};
  });
  const Tensor passed = zeros_like(closed_over);
  for (int64_t t = 0; t < 6; ++t) {
    for (const Tensor& y : decode({x.slice(1, t, t + 1), passed})) {
      expect_same_bits(y, token_shift(x).slice(1, t, t + 1));
    }
  }
}

DEVICE_TEST("capture: a bad index in a replay raises the usual error, and the next replay works") {
  const Tensor table = floats({1, 2}, {2, 1}, device);
  const Function look_up = capture(device, [&](const Tensors& in) { return embedding(in[0], table); });
  expect_values(look_up({tensor({1, 0})}), {2, 1});
  EXPECT_FAULT(look_up({tensor({1, 5})}),
               "embedding: indices must be from 0 to 1, but the one at position 1 is 5");
  expect_values(look_up({tensor({0, 0})}), {1, 1});
}

DEVICE_TEST("capture: a replay counts as a write to what it changes") {
  Tensor state = ones({2}, {.device = device});
  const Function bump = capture(device, [&](const Tensors&) { return state.copy_(state + 1); });
  bump({});
  const Tensor y = sum(leaf(ones_like(state)) * state);
  expect_values(bump({}), {3, 3});
  EXPECT_ERROR(y.backward(), "modified in place");
}

GPU_TEST("capture: the function runs once, and a captured one can be called inside another") {
  int calls = 0;
  const Function inner = capture(device, [&](const Tensors& in) { return in[0] * ++calls; });
  const Function outer =
      capture(device, [&](const Tensors& in) { return inner(in) + tensor({10.0F}).to(device); });
  for (const double value : {1, 2, 3}) expect_values(outer({floats({value}, {1}, device)}), {value + 10});
  CHECK(calls == 1);
}

GPU_TEST("capture: owns its memory, and what it closed over, until it is destroyed") {
  const size_t before = memory_stats(device).live_bytes;
  std::optional<Tensor> offset = full({1000}, 5, {.device = device});
  Function step = capture(device, [&](const Tensors& in) { return (in[0] + *offset) * 2 + 1; });
  expect_exact(step({zeros({1000})}), full({1000}, 11));
  offset.reset();
  empty_cache(device);
  Tensors others;
  for (int i = 0; i < 20; ++i) others.push_back(full({1000}, 7, {.device = device}));
  expect_exact(step({ones({1000})}), full({1000}, 13));
  for (const Tensor& other : others) expect_exact(other, full({1000}, 7));

  others.clear();
  step = nullptr;
  CHECK(memory_stats(device).live_bytes == before);
}

GPU_TEST(
    "capture: a call that cannot be replayed names itself, changes nothing, and leaves the device usable") {
  Learner learner(device, f32);
  const Tensor x = batch_for(learner);
  const Tensor on_host = zeros({1});
  const Tensor weights = learner.w.detach().clone();
  learner.w.backward(weights);
  const Tensor pending = sum(learner.w * learner.w);
  Tensor outside;
  const auto failure = [&](const std::function<void()>& call) {
    const Function step = capture(device, [&](const Tensors&) {
      learner.loss(x).backward();
      learner.optimizer.step();
      learner.optimizer.zero_grad();
      call();
      return Tensor{};
    });
    return error_from([&] { step({}); });
  };
  manual_seed(5);
  expect_contains(failure([&] { sum(x).item<float>(); }), "item: it waits for the GPU");
  expect_contains(failure([&] { x.to_vector<float>(); }), "to_vector: it waits for the GPU");
  expect_contains(failure([&] { x.to(Device::cpu()); }), "a copy to the CPU: it waits for the GPU");
  expect_contains(failure([&] { synchronize(device); }), "synchronize: it waits for the GPU");
  expect_contains(failure([&] { printed(x); }), "printing a tensor: it waits for the GPU");
  expect_contains(failure([&] { assert_close(x, x); }), "assert_close: it waits for the GPU");
  expect_contains(failure([&] { expect_right_gradients([](const Tensors& in) { return exp(in[0]); }, {x}); }),
                  "gradcheck: it waits for the GPU");
  expect_contains(failure([&] { Profiler().stop(); }), "Profiler::stop: it waits for the GPU");
  expect_contains(failure([&] { empty_cache(device); }), "empty_cache: it waits for the GPU");
  expect_contains(failure([&] { learner.optimizer.set_lr(1); }), "set_lr: inside a captured function");
  expect_contains(failure([&] { manual_seed(1); }), "manual_seed: inside a captured function");
  expect_contains(failure([&] { rand({1}); }), "rand: a replay repeats only what is done on cuda:0");
  expect_contains(failure([&] { on_host.detach().fill_(1); }), "but the function writes to f32[1] cpu");
  expect_contains(failure([&] { outside = x * 2; }), "stored a tensor in a variable outside it");
  expect_contains(failure([&] { empty({int64_t{1} << 40}, {.device = device}); }), "out of memory");

  expect_same_bits(learner.w, weights);
  expect_same_bits(learner.w.grad(), weights);
  const Tensor next = rand({3});
  manual_seed(5);
  expect_same_bits(next, rand({3}));
  pending.backward();
  expect_rounded(learner.w.grad(), 3 * weights);
  // AdamW's first step is the rate times the gradient's sign.
  learner.optimizer.step();
  expect_rounded(learner.w, (weights * 0.999) - (0.1 * weights / (abs(weights) + 1e-8)));
}

DEVICE_TEST("capture: both devices refuse the same functions, with the same errors") {
  Learner learner(device, f32);
  const Tensor x = batch_for(learner);
  Tensor outside;
  const auto failure = [&](const std::function<void(Tensors&)>& call, const Tensors& inputs = {}) {
    const Function step = capture(device, [&](Tensors in) {
      call(in);
      return Tensor{};
    });
    return error_from([&] { step(inputs); });
  };
  expect_contains(failure([&](Tensors&) { sum(x).item<float>(); }), "item: it waits for the GPU");
  expect_contains(failure([&](Tensors&) { x.to_vector<float>(); }), "to_vector: it waits for the GPU");
  expect_contains(failure([&](Tensors&) { printed(x); }), "printing a tensor: it waits for the GPU");
  expect_contains(failure([&](Tensors&) { synchronize(device); }), "synchronize: it waits for the GPU");
  expect_contains(failure([&](Tensors&) { empty_cache(device); }), "empty_cache: it waits for the GPU");
  expect_contains(failure([&](Tensors&) { assert_equal(x, x); }), "assert_equal: it waits for the GPU");
  expect_contains(failure([&](Tensors&) { learner.optimizer.set_lr(1); }),
                  "set_lr: inside a captured function");
  expect_contains(failure([&](Tensors&) { manual_seed(1); }), "manual_seed: inside a captured function");
  expect_contains(failure([&](Tensors&) { load_npy("none.npy"); }), "load_npy: inside a captured function");

  const std::string kept = "capture: the function stored a tensor in a variable outside it";
  expect_contains(failure([&](Tensors&) { outside = x * 2; }), kept);
  expect_contains(failure([&](Tensors& in) { outside = in[0].select(0, 0); }, {x}), kept);
  const auto keep_gradient = [&](Tensors&) {
    sum(learner.w).backward();
    outside = learner.w.grad();
  };
  expect_contains(failure(keep_gradient), kept);

  expect_contains(failure([](Tensors&) {}, {learner.w}), "so no gradient would reach input 0");
  expect_contains(failure([](Tensors& in) { in[0].zero_(); }, {x, x}), "overlaps another tensor");
  expect_contains(failure([&](Tensors&) { x.detach().zero_(); }, {x}), "overlaps another tensor");
  expect_contains(failure([](Tensors& in) { in[0].zero_(); }, {x.expand({2, 4, 8})}), "is expanded");
}

DEVICE_TEST("capture: results are untracked copies, and host values of any dtype may be made inside") {
  const Tensor w = leaf(floats({1}, {1}, device));
  const MultiFunction step = capture(device, [&](const Tensors&) {
    return Tensors{w, w * 2, tensor({3.0}, {.dtype = i32, .device = device})};
  });
  const Tensors results = step({});
  w.detach().zero_();
  CHECK_FALSE((results[0].requires_grad() || results[1].requires_grad()));
  for (int i = 0; i < 3; ++i) expect_values(results[i], {i + 1.0});
}

CPU_TEST("capture: a write through an input's address reaches the input") {
  const Function bump = capture(device, [](const Tensors& in) { return ++in[0].data<float>()[1], Tensor{}; });
  const Tensor x = zeros({2, 2});
  bump({x.select(1, 0)});
  expect_values(x, {0, 0, 1, 0});
}

GPU_TEST("capture: refuses inputs that a replay could not follow") {
  const Tensor table = floats({1, 2}, {2, 1}, device);
  Tensor ids = tensor({1});
  const Function look_up = capture(device, [&](const Tensors&) { return embedding(ids, table); });
  expect_values(look_up({}), {2});
  expect_values(look_up({}), {2});
  EXPECT_ERROR(look_up({leaf(table)}), "capture: inputs are copied, so no gradient would reach input 0");
  *ids.data<int32_t>() = 0;
  EXPECT_ERROR(look_up({}),
               "capture: the function read i32[1] cpu, which has changed since. Pass it as an input");
  EXPECT_ERROR(capture(device, Function{}), "capture: the function is empty");
}

GPU_TEST("capture: another thread's work stays out of the graph") {
  Tensor counter = zeros({1}, {.device = device});
  std::atomic<bool> done = false;
  std::future<int> additions = std::async(std::launch::async, [&] {
    int count = 0;
    for (; !done || count == 0; ++count) {
      counter.copy_(counter + 1);
      if (count % 16 == 0) empty_cache(device);
    }
    return count;
  });
  for (int i = 0; i < 30; ++i) {
    const Function doubled = capture(device, [](const Tensors& in) { return in[0] + in[0]; });
    for (const double value : {1, 2}) expect_values(doubled({floats({value}, {1}, device)}), {2 * value});
  }
  done = true;
  const double count = additions.get();
  expect_values(counter, {count});
}

}  // namespace
}  // namespace backreel::testing
