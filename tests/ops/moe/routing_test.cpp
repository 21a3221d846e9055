#include <algorithm>
#include <numeric>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("Routing: sorts by expert, and keeps the tokens' order") {
  const Routing routing(integers({3, 0, 0, 1, 3, 1}, device).reshape({3, 2}), 5);
  expect_same_bits(routing.batch_sizes(), integers({2, 2, 0, 2, 0}, device));
  expect_values(routing.dispatch(floats({10, 20, 30}, {3, 1}, device)), {10, 20, 20, 30, 10, 30});
  expect_values(routing.combine(floats({1, 2, 3, 4, 5, 6}, {6, 1}, device),
                                floats({1, 10, 1, 10, 1, 10}, {3, 2}, device)),
                {15, 32, 46});
  expect_values(Routing(zeros({0, 2}, {.dtype = i32, .device = device}), 2).batch_sizes(), {0, 0});
}

DEVICE_TEST("Routing: a routed layer equals each token visiting its experts") {
  for (const int64_t tokens : {1, 50, 70000}) {
    const int64_t expert_count = (tokens / 10) + 3;
    const Tensor x = normal({tokens, 3}, device);
    const Tensor matrices = normal({expert_count, 3, 2}, device);
    const Tensor experts = randint(0, expert_count, {tokens, 2}, {.device = device});
    const Tensor weights = normal({tokens, 2}, device);
    const Routing routing(experts, expert_count);
    const Tensor visited = index_select(matrices, 0, experts.reshape({-1})).reshape({tokens, 2, 3, 2});
    const Tensor answers = sum(visited * x.reshape({tokens, 1, 3, 1}), 2);
    expect_rounded(routing.combine(gmm(routing.dispatch(x), matrices, routing.batch_sizes()), weights),
                   sum(answers * weights.unsqueeze(-1), 1));
  }
}

DEVICE_TEST("Routing: gradients") {
  const auto layer = [](const Tensors& in) {
    const Routing routing(in[0], 3);
    return routing.combine(gmm(routing.dispatch(in[1]), in[2], routing.batch_sizes()), in[3]);
  };
  for (const DType dtype : kFloats) {
    expect_right_gradients(layer, {randint(0, 3, {5, 2}, {.device = device}), normal({5, 4}, device, dtype),
                                   normal({3, 4, 2}, device, dtype), normal({5, 2}, device, dtype)});
  }
}

DEVICE_TEST("Routing: an expert of -1 gets a row of zeros in the last group, which combine ignores") {
  const Routing routing(integers({-1, 0, 1, -1, -1, -1}, device).reshape({3, 2}), 3);
  expect_same_bits(routing.batch_sizes(), integers({1, 1, 4}, device));

  const Tensor x = leaf(floats({10, 20, kNan}, {3, 1}, device));
  const Tensor rows = routing.dispatch(x);
  expect_values(rows, {10, 20, 0, 0, 0, 0});
  rows.backward(floats({1, 2, kNan, kNan, kNan, kNan}, {6, 1}, device));
  expect_values(x.grad(), {1, 2, 0});

  const Tensor y = leaf(floats({3, 4, kNan, kNan, kNan, kNan}, {6, 1}, device));
  const Tensor weights = leaf(floats({kNan, 2, 3, kNan, kNan, kNan}, {3, 2}, device));
  const Tensor combined = routing.combine(y, weights);
  expect_values(combined, {6, 12, 0});
  combined.backward(floats({5, 7, kNan}, {3, 1}, device));
  expect_values(y.grad(), {10, 21, 0, 0, 0, 0});
  expect_values(weights.grad(), {0, 15, 28, 0, 0, 0});
  EXPECT_FAULT(Routing(integers({-2}, device).reshape({1, 1}), 3), "position 0 is -2 (-1 stands for none)");
}

DEVICE_TEST("Routing: bad arguments are refused") {
  const Tensor experts = integers({0, 3}, device).reshape({2, 1});
  EXPECT_FAULT(Routing(experts, 3), "Routing: experts must be from 0 to 2, but the one at position 1 is 3");
  const Routing routing(experts, 4);
  EXPECT_ERROR(routing.dispatch(normal({3, 2}, device)),
               "dispatch: x must be [2, width] for experts of shape [2,1]");
  EXPECT_ERROR(routing.combine(normal({2, 2}, device), normal({2}, device)),
               "combine: weights must be [2,1]");
  EXPECT_ERROR(routing.combine(normal({2, 2}, device), normal({2, 1}, device), normal({2}, device)),
               "combine: the residual must be [2,2], but is f32[2]");
}

DEVICE_TEST("Routing: is a stable sort at every size") {
  for_each_seed(30, [&] {
    const int64_t tokens = any_of(std::array{1, 31, 1024, 1025, 8192, 8193, 20000});
    const int64_t expert_count = any_of(std::array{1, 8, 33, 512, 543, 544});
    INFO(tokens, " tokens to ", expert_count, " experts");
    const Tensor experts = randint(any_between(0, expert_count - 1), expert_count, {tokens, 1});
    const std::vector<int64_t> chosen = experts.to_vector<int64_t>();
    std::vector<int64_t> order(tokens);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t token) { return chosen[token]; });
    std::vector<int64_t> sizes(expert_count);
    for (const int64_t expert : chosen) ++sizes[expert];

    with_each_kernel(device, [&] {
      const Routing routing(experts.to(any_bool() ? i32 : i64).to(device), expert_count);
      expect_same_bits(routing.batch_sizes(), tensor(sizes));
      expect_exact(routing.dispatch(arange(tokens, {.dtype = f32, .device = device}).unsqueeze(1)),
                   tensor(order, {tokens, 1}).to(f32));
    });
  });
}

DEVICE_TEST("Routing: dispatch and combine equal their unfused forms") {
  for_each_seed(40, [&] {
    const int64_t tokens = any_between(0, 40);
    const int64_t choices = any_between(0, 3);
    const int64_t width = any_of(std::array{0, 1, 7, 64, 1024, 1032, 8200});
    const DType dtype = any_of(kFloats);
    INFO(tokens, " by ", choices, " by ", width, " in ", dtype);
    const Tensor experts = randint(0, 4, {tokens, choices});
    const Routing routing(any_index_form(experts, device), 4);
    const int64_t rows = tokens * choices;
    const Tensor slot_of_row = topk(experts.reshape({rows}).to(f64), rows, {.largest = false}).indices;
    const Tensor row_of_slot = topk(slot_of_row.to(f64), rows, {.largest = false}).indices;
    const auto input = [&](const Shape& shape) { return any_layout(normal(shape, device, dtype)); };

    // x has a second use, whose gradient the kernel adds to its own.
    expect_like_unfused(
        [&](const Tensors& in) {
          const Tensor out = routing.dispatch(in[0]);
          return cat({out, in[0] * 2}, 0);
        },
        [&](const Tensors& in) {
          const Tensor by_slot = in[0].unsqueeze(1).expand({tokens, choices, width});
          return cat({index_select(by_slot.reshape({rows, width}), 0, slot_of_row), in[0] * 2}, 0);
        },
        {input({tokens, width})});
    const bool with_residual = any_bool();
    expect_like_unfused(
        [&](const Tensors& in) { return routing.combine(in[0], in[1], with_residual ? in[2] : Tensor{}); },
        [&](const Tensors& in) {
          const Tensor by_slot = index_select(in[0], 0, row_of_slot).reshape({tokens, choices, width});
          return sum(by_slot * in[1].unsqueeze(2), 1) + in[2] * (with_residual ? 1 : 0);
        },
        {input({rows, width}), input({tokens, choices}), input({tokens, width})});
  });
}

}  // namespace
}  // namespace backreel::testing
