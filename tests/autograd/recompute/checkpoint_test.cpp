#include <thread>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using Caller = Tensor (*)(const Function& function, const Tensors& inputs);

Tensor directly(const Function& function, const Tensors& inputs) { return function(inputs); }

// Runs a program twice from one seed: once calling functions directly, and once through checkpoint.
void expect_no_difference(const std::function<Tensors(Caller call)>& program) {
  manual_seed(1);
  const Tensors expected = program(directly);
  manual_seed(1);
  const Tensors actual = program(checkpoint);
  REQUIRE(actual.size() == expected.size());
  for (size_t i = 0; i < actual.size(); ++i) expect_same_bits(actual[i], expected[i]);
}

Tensor one_two(Device device) { return leaf(floats({1, 2}, {2}, device)); }
Tensor squared(const Tensors& in) { return in[0] * in[0]; }

Tensor with_dropout(const Tensors& in) {
  const Tensor chance = rand(in[0].shape(), {.device = in[0].device()});
  return tanh(in[0]) * (chance < 0.5).to(f32);
}

DEVICE_TEST("checkpoint: gradients have the same bits, closed-over tensors' too") {
  for (const DType dtype : {bf16, f32}) {
    expect_no_difference([&](Caller call) -> Tensors {
      const Tensor x = leaf(normal({5, 8}, device, dtype));
      const Tensor gain = leaf(normal({8}, device, dtype));
      Tensor w = leaf(normal({8, 8}, device, dtype));
      w.set_grad_dtype(f32);
      const Tensor shared_result = sin(x);
      const auto block = [=](const Tensors& in) {
        return in[0] + (silu(matmul(rms_norm(in[0], gain), w)) * shared_result);
      };
      Tensor y = x;
      for (int i = 0; i < 3; ++i) y = call(block, {y});
      sum(y * shared_result).backward();
      return {y, x.grad(), gain.grad(), w.grad()};
    });
  }
}

DEVICE_TEST("checkpoint: no input need be tracked, or defined") {
  const Tensor w = one_two(device);
  const auto scale = [w](const Tensors& in) { return in[0] * w * w; };
  sum(checkpoint(scale, {floats({3, 4}, {2}, device), {}})).backward();
  expect_values(w.grad(), {6, 16});
  CHECK_FALSE(checkpoint(squared, {w.detach()}).requires_grad());
}

DEVICE_TEST("checkpoint: only one segment's activations are alive at a time") {
  constexpr size_t kBytes = 4096;
  constexpr int kCount = 8;
  const Tensor x = leaf(zeros({kBytes / 4}, {.device = device}));
  const auto block = [](const Tensors& in) {
    Tensor y = in[0];
    for (int i = 0; i < kCount; ++i) y = sin(y);
    return y;
  };
  const size_t before = memory_stats(device).live_bytes;
  const auto held = [&] { return (memory_stats(device).live_bytes - before) / kBytes; };
  reset_peak_memory(device);

  Tensor y = x;
  for (int i = 0; i < kCount; ++i) y = checkpoint(block, {y});
  CHECK(held() == kCount);
  const Tensor dy = ones_like(y);
  y.backward(dy, {.retain_tape = true});
  CHECK(held() == kCount + 2);
  CHECK(memory_stats(device).peak_bytes - before <= ((2 * kCount) + 3) * kBytes);
  y.backward(dy);
  CHECK(held() == 3);
  expect_exact(x.grad(), full(x.shape(), 2));
}

DEVICE_TEST("checkpoint: random masks repeat, and the generator goes on as without it") {
  expect_no_difference([&](Caller call) -> Tensors {
    const Tensor x = leaf(normal({64}, device));
    const Tensor y = call(with_dropout, {x}) + call(with_dropout, {x * 2});
    const Tensor drawn_between = rand({4});
    sum(y).backward();
    return {x.grad(), drawn_between, rand({4})};
  });
}

DEVICE_TEST("checkpoint: a function that seeds the generator does so once") {
  expect_no_difference([&](Caller call) -> Tensors {
    const Tensor x = leaf(normal({64}, device));
    const auto seeded = [](const Tensors& in) {
      manual_seed(7);
      return with_dropout(in);
    };
    sum(call(seeded, {x})).backward();
    return {x.grad(), rand({4})};
  });
}

CPU_TEST("checkpoint: another thread's draws do not shift the function's") {
  const Tensor x = leaf(ones({64}));
  const auto interrupted = [](const Tensors& in) {
    std::thread([] { rand({1}); }).join();
    return in[0] * rand({64});
  };
  const Tensor y = checkpoint(interrupted, {x});
  sum(y).backward();
  expect_same_bits(x.grad(), y);
}

DEVICE_TEST("checkpoint: several outputs, of which some get a gradient") {
  const Tensor x = one_two(device);
  int calls = 0;
  const auto several = [&calls](const Tensors& in) -> Tensors {
    ++calls;
    return {square(in[0]), argmax(in[0]), in[0] * 3, in[0], exp(in[0])};
  };
  const Tensors outputs = checkpoint(several, {x});
  expect_values(outputs[1], {1});
  sum(outputs[0] + outputs[2] + outputs[3]).backward();
  expect_values(x.grad(), {6, 8});
  CHECK(calls == 2);
  sum(outputs[4] * 0).backward();
  CHECK(calls == 3);
}

DEVICE_TEST("checkpoint: a retained tape runs again, and a freed one does not") {
  const Tensor x = one_two(device);
  const Tensor y = checkpoint(squared, {x});
  sum(y).backward({.retain_tape = true});
  sum(y).backward();
  expect_values(x.grad(), {4, 8});
  EXPECT_ERROR(sum(y).backward(), "has already run and freed the record of multiply");
}

DEVICE_TEST("checkpoint: inside another, or under NoGrad, it only calls the function") {
  const Tensor x = one_two(device);
  int calls = 0;
  const auto inner = [&calls](const Tensors& in) {
    ++calls;
    return squared(in);
  };
  sum(checkpoint([&](const Tensors& in) { return checkpoint(inner, in) * in[0]; }, {x})).backward();
  expect_values(x.grad(), {3, 12});
  CHECK(calls == 2);

  const NoGrad no_grad;
  expect_values(checkpoint([](const Tensors& in) { return in[0].detach().fill_(5); }, {x}), {5, 5});
}

DEVICE_TEST("checkpoint: a write to what the function read makes backward throw") {
  const Tensor x = one_two(device);
  Tensor input = ones_like(x);
  Tensor closed_over = ones_like(x);
  Tensor only_saved = ones_like(x);
  const auto backward = [](const BackwardContext& context) {
    return Tensors{context.grad() * context.saved(0)};
  };
  const auto function = [=](const Tensors& in) {
    const Tensor y = square(x + in[0] + closed_over);
    return record("mine", {.inputs = {y}, .outputs = {y}, .saved = {only_saved}, .backward = backward})[0];
  };
  for (Tensor* written : {&input, &closed_over, &only_saved}) {
    const Tensor loss = sum(checkpoint(function, {input}));
    written->fill_(2);
    EXPECT_ERROR(loss.backward(), "backward: a checkpointed function read a tensor (f32[2] ");
  }
  CHECK_FALSE(x.grad().defined());
}

DEVICE_TEST("checkpoint: the function may write only to what it made") {
  const Tensor x = one_two(device);
  const Tensor state = ones_like(x);
  const auto zeroing = [=](const Tensors& in) { return in[0] * state.detach().zero_(); };
  const auto copying = [=](const Tensors& in) { return state.detach().copy_(in[0].detach()); };
  EXPECT_ERROR(checkpoint(zeroing, {x}), "checkpoint: the function runs twice, so it may write only to");
  EXPECT_ERROR(checkpoint(copying, {x}), "but it writes to f32[2] ");
  expect_values(state, {1, 1});

  sum(checkpoint([](const Tensors& in) { return in[0] * empty_like(in[0]).fill_(3); }, {x})).backward();
  expect_values(x.grad(), {3, 3});

  const auto spoiling = [](const Tensors& in) {
    Tensor scale = ones_like(in[0]);
    const Tensor y = in[0] * scale;
    scale.zero_();
    return y;
  };
  EXPECT_ERROR(sum(checkpoint(spoiling, {x})).backward(), "backward: multiply saved a tensor");
}

DEVICE_TEST("checkpoint: a function that does something else the second time is refused") {
  const Tensor x = one_two(device);
  const auto changing_to = [&](const Function& first, const Function& second) {
    const Function* current = &first;
    const Tensor y = checkpoint([&current](const Tensors& in) { return (*current)(in); }, {x});
    current = &second;
    sum(y).backward();
  };
  const auto times = [](const Tensor& factor) {
    return [factor](const Tensors& in) { return in[0] * factor; };
  };
  const auto drawing = [](const Tensors& in) { return rand({1}).defined() ? squared(in) : Tensor{}; };
  EXPECT_ERROR(changing_to(squared, [](const Tensors& in) { return exp(in[0]); }),
               "checkpoint: the function must do the same when backward calls it again, but where it first "
               "recorded multiply(f32[2] ");
  EXPECT_ERROR(changing_to(squared, times(x.detach())), ", untracked) -> f32[2] ");
  EXPECT_ERROR(changing_to(squared, [](const Tensors& in) { return in[0]; }), "it now recorded no more");
  EXPECT_ERROR(changing_to(times(ones_like(x)), times(zeros_like(x))),
               "it now read another: a tensor (f32[2] ");
  EXPECT_ERROR(changing_to(squared, drawing), "it first drew 0 random tensors and now 1");
  CHECK_FALSE(x.grad().defined());
}

DEVICE_TEST("checkpoint: a number that changes before backward is refused, even where the output hides it") {
  using Use = Tensor (*)(const Tensor& x, int i);
  const std::vector<Use> uses{
      [](const Tensor& x, int i) { return x * i; },
      [](const Tensor& x, int i) { return x * full({}, i, x.options()); },
      [](const Tensor& x, int i) { return x * tensor({i}, x.options()); },
      [](const Tensor& x, int i) { return x.select(0, i); },
      [](const Tensor& x, int i) { return x.transpose(0, i); },
      [](const Tensor& x, int i) { return sum(x, i); },
      [](const Tensor& x, int i) { return cumsum(x, i); },
      [](const Tensor& x, int i) { return max(x, i).values; },
      [](const Tensor& x, int i) { return x * arange(i, i + 2, x.options()); },
      [](const Tensor& x, int i) { return x * linspace(0, i, 2, x.options()); },
      [](const Tensor& x, int i) { return x * randint(i, 9, {2}, x.options()); },
      [](const Tensor& x, int i) { return x * (i == 0 ? sin(x.detach()) : cos(x.detach())); },
      [](const Tensor& x, int i) { return x * Tensors{zeros_like(x), ones_like(x)}[i]; },
      [](const Tensor& x, int i) { return rms_norm(x, ones({2}, x.options()), i + 1); },
      [](const Tensor& x, int i) { return topk(x, 1, {.largest = i == 0}).values; },
      [](const Tensor& x, int i) { return gmm(x, x.unsqueeze(0), tensor({2}), {.trans_b = i == 0}); },
      [](const Tensor& x, int i) { return cross_entropy(x, tensor({0, 1}), {Reduction(i)}); }};
  for (const Use use : uses) {
    const Tensor x = leaf(zeros({2, 2}, {.device = device}));
    int i = 0;
    const Tensor y = checkpoint([&](const Tensors& in) { return use(in[0], i); }, {x});
    ++i;
    EXPECT_ERROR(sum(y).backward(), "checkpoint: the function must do the same when backward calls it again");
    CHECK_FALSE(x.grad().defined());
  }
}

DEVICE_TEST("checkpoint: a change that only the output shows is refused, down to one element") {
  for (const int64_t size : {1, 2048, 5001}) {
    const Tensor x = leaf(ones({size + 1}, {.dtype = bf16, .device = device}));
    for (const int64_t position : {int64_t{0}, size / 2, size - 1}) {
      // This stands for a user's kernel: it takes an address, and another thread's ops are not seen.
      double value = 2;
      const auto function = [&](const Tensors& in) {
        const Tensor y = in[0].detach().clone().slice(0, 1);
        CHECK(y.raw_data() != nullptr);
        std::thread([&] { y.select(0, position).fill_(value); }).join();
        return record("mine", {in[0]}, y, [](const Tensor&) { return Tensor{}; });
      };
      const Tensor loss = sum(checkpoint(function, {x}));
      loss.backward({.retain_tape = true});
      synchronize(device);
      value = 3;
      EXPECT_FAULT(loss.backward(), "but it now returns other values");
    }
  }
}

CPU_TEST("checkpoint: misuse is refused") {
  const Tensor x = one_two(device);
  const auto differentiating = [](const Tensors& in) {
    sum(in[0]).backward();
    return in[0];
  };
  EXPECT_ERROR(checkpoint(differentiating, {x}),
               "backward: a checkpointed function runs twice, so it must not");
  EXPECT_ERROR(checkpoint(Function{}, {x}), "checkpoint: the function is empty");
  EXPECT_ERROR(checkpoint(MultiFunction{}, {x}), "checkpoint: the function is empty");
  EXPECT_ERROR(sum(checkpoint([](const Tensors& in) { return in[0].to(f8e5m2).to(f32); }, {x})).backward(),
               "the cast to f8e5m2 has no gradient rule");
  sum(checkpoint(squared, {x})).backward();
  expect_values(x.grad(), {2, 4});
}

CPU_TEST("checkpoint: a long chain that is dropped frees itself without recursion [slow]") {
  const Tensor x = leaf(scalar(1));
  const size_t before = memory_stats(device).live_bytes;
  Tensor y = x;
  for (int i = 0; i < 200000; ++i) y = checkpoint(squared, {y});
  y = {};
  CHECK(memory_stats(device).live_bytes == before);
}

}  // namespace
}  // namespace backreel::testing
