#include <cmath>

#include "tests/ops/reference/like_reference.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

double share_of(const Tensor& mask) { return mean(mask.to(f64)).item<double>(); }

DEVICE_TEST("dropout: a seed gives one mask on every device, in every type and layout, and backward") {
  for (const DType dtype : kFloats) {
    for (const Shape& shape : {Shape{}, Shape{0, 3}, Shape{7, 9}}) {
      const Tensor x = any_layout(normal(shape, device, dtype));
      const auto seeded = [](const Tensor& in) {
        manual_seed(5);
        return dropout(in, 0.3);
      };
      const Tensor keep = seeded(ones(shape)) != 0;
      expect_like_reference(seeded, x, reference::dropout(x, 0.3, keep),
                            [&](const Tensor& dy) { return reference::dropout(dy, 0.3, keep); });
    }
  }
}

DEVICE_TEST("dropout: drops a share p, independently of its neighbours and of the last call") {
  const Tensor x = ones({100000}, {.device = device});
  for (const double p : {0.01, 0.5, 0.9}) {
    const Tensor dropped = dropout(x, p) == 0;
    const double margin = 5 * std::sqrt(p * (1 - p) / 1e5);
    CHECK(std::abs(share_of(dropped) - p) < margin);
    CHECK(std::abs(share_of(dropped & (dropout(x, p) == 0)) - (p * p)) < 2 * margin);
    for (const int64_t lag : {1, 4}) {
      const Tensor both = dropped.slice(0, lag, x.numel()) & dropped.slice(0, 0, -lag);
      CHECK(std::abs(share_of(both) - (p * p)) < 2 * margin);
    }
  }
}

CPU_TEST("dropout: the mask does not depend on the threads") {
  const Tensor x = normal({100001}, device);
  manual_seed(1);
  const Tensor expected = dropout(x, 0.5);
  with_each_thread_count([&] {
    manual_seed(1);
    expect_same_bits(dropout(x, 0.5), expected);
  });
}

DEVICE_TEST("dropout: p of 0 and 1, and bad arguments") {
  const Tensor x = leaf(floats({1, kInf, kNan}, {3}, device));
  expect_same_bits(dropout(x, 0), x);
  expect_values(dropout(x, 1), {0, 0, 0});
  dropout(x, 1).backward(x.detach());
  expect_values(x.grad(), {0, 0, 0});
  for (const double p : {-0.1, 1.1, kNan}) EXPECT_ERROR(dropout(x, p), "dropout: p must be from 0 to 1");
  EXPECT_ERROR(dropout(x > 0, 0.5), "dropout: the input must be f16, bf16, f32 or f64");
}

DEVICE_TEST("dropout: each replay draws the mask of an eager call, and a recomputation repeats it") {
  Tensor x = leaf(ones({256}, {.device = device}));
  const Function layer = [](const Tensors& in) { return square(dropout(in[0], 0.5)); };
  const Function step = capture(device, [&](const Tensors& in) {
    const Tensor y = checkpoint(layer, {x * in[0]});
    sum(y).backward();
    return y;
  });
  const Tensor one = ones({1}, {.device = device});
  manual_seed(2);
  const Tensors replayed{step({one}), step({one}), step({one})};
  CHECK(share_of(replayed[1] != replayed[2]) > 0.3);
  expect_same_bits(x.grad(), 2 * (replayed[0] + replayed[1] + replayed[2]));
  manual_seed(2);
  for (const Tensor& y : replayed) expect_same_bits(y, layer({x}));
}

DEVICE_TEST("dropout: saves no mask, and checkpointing sees a changed p") {
  const Tensor x = leaf(ones({1 << 16}, {.device = device}));
  const size_t before = memory_stats(device).live_bytes;
  const Tensor total = sum(dropout(x, 0.5));
  CHECK(memory_stats(device).live_bytes - before < 4096);

  double p = 0.5;
  const Tensor y = sum(checkpoint([&](const Tensors& in) { return dropout(in[0], p); }, {x}));
  p = 0.25;
  EXPECT_ERROR(y.backward(), "gives them other arguments");
}

}  // namespace
}  // namespace backreel::testing
