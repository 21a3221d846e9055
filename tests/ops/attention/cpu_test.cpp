#include <cmath>

#include "tests/support/cpu_testing.h"

// Cases aimed at the edges of the CPU's panels, tiles, blocks and splits.
namespace backreel::testing {
namespace {

struct Sizes {
  int64_t queries, keys, heads, groups, width, value_width;
  bool causal = true;
  int64_t window = 0;
};

// For one sequence.
Tensor unfused(const Tensors& qkv, const Sizes& s) {
  const auto by_head = [&](const Tensor& x) {
    const int64_t tokens = x.size(1);
    const Tensor repeated = x.reshape({tokens, x.size(2), 1, x.size(3)})
                                .expand({tokens, x.size(2), s.heads / x.size(2), x.size(3)});
    return repeated.reshape({tokens, s.heads, x.size(3)}).transpose(0, 1);
  };
  const Tensor age = arange(s.keys - s.queries, s.keys).reshape({s.queries, 1}) - arange(s.keys);
  const Tensor is_recent = (age < (s.window > 0 ? s.window : s.keys)).to(f64);
  const Tensor seen = s.causal ? is_recent * (age >= 0).to(f64) : is_recent;
  const Tensor scores = matmul(by_head(qkv[0]), by_head(qkv[1]).transpose(1, 2)) / std::sqrt(s.width);
  const Tensor weights = softmax(where(seen > 0, scores, -1e300), 2) * seen;
  return matmul(weights, by_head(qkv[2])).transpose(0, 1).reshape({1, s.queries, s.heads, s.value_width});
}

// q, k, v and dy.
Tensors inputs_of(const Sizes& s, DType dtype) {
  const Device cpu = Device::cpu();
  return {normal({1, s.queries, s.heads, s.width}, cpu, dtype),
          normal({1, s.keys, s.groups, s.width}, cpu, dtype),
          normal({1, s.keys, s.groups, s.value_width}, cpu, dtype),
          normal({1, s.queries, s.heads, s.value_width}, cpu, dtype)};
}

// The result, dq, dk and dv.
Tensors differentiate(const Function& function, const Tensors& inputs, DType dtype) {
  const Tensors qkv{leaf(inputs[0].to(dtype)), leaf(inputs[1].to(dtype)), leaf(inputs[2].to(dtype))};
  const Tensor out = function(qkv);
  out.backward(inputs[3].to(dtype));
  return {out.detach(), qkv[0].grad(), qkv[1].grad(), qkv[2].grad()};
}

Tensors fused_results(const Tensors& inputs, const AttentionOptions& options) {
  const auto fused = [&](const Tensors& x) { return attention(x[0], x[1], x[2], options); };
  return differentiate(fused, inputs, inputs[0].dtype());
}

void expect_right(const Sizes& s, DType dtype) {
  INFO(s.queries, " queries, ", s.keys, " keys, ", s.heads, " heads on ", s.groups, ", widths ", s.width,
       " and ", s.value_width, ", causal ", s.causal, ", window ", s.window, ", ", dtype);
  const Tensors inputs = inputs_of(s, dtype);
  const Tensors expected = differentiate([&](const Tensors& x) { return unfused(x, s); }, inputs, f64);
  with_each_vector_level([&] {
    const Tensors actual = fused_results(inputs, {.causal = s.causal, .window = s.window});
    for (const int i : {0, 3}) expect_rounded(actual[i], expected[i]);
    for (const int i : {1, 2}) {
      if (dtype == f32 || dtype == f64) {
        expect_rounded(actual[i], expected[i]);
      } else {  // These two come from the rounded result.
        CHECK_NOTHROW(assert_close(actual[i].to(f64), expected[i],
                                   {.rtol = 0.01, .atol = dtype == f16 ? 0.004 : 0.03}));
      }
    }
  });
}

CPU_TEST("attention on the CPU: rows around a panel and a block") {
  for (const int64_t rows : {17, 24, 25, 47, 48, 49, 97}) {
    expect_right({rows, any_between(1, 100), 1, 1, 8, 5, any_bool()}, any_of(kFloats));
  }
  // Panels and blocks that end among the heads of a query.
  for (const DType dtype : kFloats) expect_right({23, 23, 10, 2, 16, 16}, dtype);
}

CPU_TEST("attention on the CPU: keys around a tile, under windows that leave tiles and keys out") {
  for (const int64_t keys : {127, 128, 129, 261})
    expect_right({20, keys, 2, 1, 4, 4, any_bool()}, any_of(kFloats));
  for (const int64_t window : {1, 5, 130})
    expect_right({110, 270, 1, 1, 3, 6, true, window}, any_of(kFloats));
}

CPU_TEST("attention on the CPU: widths around a vector and a tile") {
  constexpr std::array kWidths{1, 3, 8, 9, 16, 24, 31, 32, 33, 48, 64, 80};
  for (const int64_t width : kWidths) {
    expect_right({9, 11, 4, 2, width, any_of(kWidths)}, any_of(kFloats));
    expect_right({1, 19, 4, 2, any_of(kWidths), width}, any_of(kFloats));
  }
}

CPU_TEST("attention on the CPU: decoding with every count of rows, and around a split") {
  for (int64_t rows = 1; rows <= 16; ++rows) {
    expect_right({1, any_between(1, 40), 2 * rows, 2, 32, 32}, kFloats[rows / 4 % 4]);
  }
  for (const int64_t keys : {3, 64, 65, 200}) expect_right({4, keys, 8, 2, 32, 32}, any_of(kFloats));
  // Under this window, some rows see nothing of the first split, and some nothing of the last.
  expect_right({16, 100, 4, 4, 32, 32, true, 52}, f32);
}

CPU_TEST("attention on the CPU: a few blocks split their keys") {
  expect_right({17, 1100, 1, 1, 2, 3}, f32);
  expect_right({50, 600, 1, 1, 3, 2, true, 480}, f64);
}

CPU_TEST("attention on the CPU: large blocks, and rows too wide for scratch memory [slow]") {
  for (const DType dtype : kFloats) expect_right({400, 420, 18, 2, 40, 24}, dtype);
  expect_right({18, 20, 1, 1, 30001, 20000}, f64);
  expect_right({8, 20, 2, 1, 70001, 64000}, f64);
}

CPU_TEST("attention on the CPU: the same bits for any number of threads") {
  for (const Sizes& s : {Sizes{300, 300, 2, 1, 8, 8},
                         {300, 300, 1, 1, 8, 8, true, 70},
                         {20, 1600, 1, 1, 8, 8},
                         {1, 900, 8, 1, 32, 32}}) {
    const Tensors inputs = inputs_of(s, any_bool() ? f32 : bf16);
    const AttentionOptions options{.causal = true, .window = s.window};
    const Tensors expected = fused_results(inputs, options);
    with_each_thread_count([&] {
      const Tensors actual = fused_results(inputs, options);
      for (size_t i = 0; i < actual.size(); ++i) expect_same_bits(actual[i], expected[i]);
      expect_same_bits(attention(inputs[0], inputs[1], inputs[2], options), expected[0]);
    });
  }
}

CPU_TEST("attention on the CPU: one key takes all the weight of huge scores, exactly") {
  for (const int64_t queries : {2, 30}) {
    Tensors inputs = inputs_of({queries, 150, 1, 1, 32, 32}, f32);
    inputs[0] = inputs[0] * 1e15;
    inputs[1] = inputs[1] * 1e15;
    const Tensor q = inputs[0].reshape({queries, 32}).to(f64);
    const Tensor k = inputs[1].reshape({150, 32}).to(f64);
    const Tensor chosen = softmax(matmul(q, k.transpose(0, 1)), 1).to(f32);
    with_each_vector_level([&] {
      const Tensors actual = fused_results(inputs, {});
      expect_exact(actual[0].reshape({queries, 32}), matmul(chosen, inputs[2].reshape({150, 32})));
      for (const int i : {1, 2}) expect_exact(actual[i], zeros_like(actual[i]));
      expect_rounded(actual[3].reshape({150, 32}),
                     matmul(chosen.transpose(0, 1), inputs[3].reshape({queries, 32})));
    });
  }
}

}  // namespace
}  // namespace backreel::testing
