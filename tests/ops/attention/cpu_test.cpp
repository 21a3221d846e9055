#include "tests/ops/attention/attention_testing.h"
#include "tests/support/cpu_testing.h"

// Cases aimed at the edges of the CPU's panels, tiles, blocks and splits. Sizes are the batch, queries, keys,
// heads, groups and the two widths.
namespace backreel::testing {
namespace {

void expect_right(const AttentionSizes& sizes, DType dtype,
                  const AttentionOptions& options = {.causal = true}) {
  const AttentionCase c = normal_case(sizes, Device::cpu(), dtype, options);
  INFO("q ", printed(c.q.shape()), ", v ", printed(c.v.shape()), ", ", printed(dtype));
  const Tensors expected = reference_results_of(c);
  const Tensors tolerances = tolerances_of(c, expected);
  with_each_vector_level([&] {
    const Tensors actual = results_of(c);
    for_each_result([&](size_t i) { expect_within(actual[i], expected[i], tolerances[i]); });
  });
}

CPU_TEST("attention on the CPU: rows around a panel and a block") {
  for (const int64_t rows : {17, 24, 25, 47, 48, 49, 97}) {
    expect_right({1, rows, any_between(1, 100), 1, 1, 8, 5}, any_of(kFloats), {.causal = any_bool()});
  }
  // Panels and blocks that end among the heads of a query.
  for (const DType dtype : kFloats) expect_right({1, 23, 23, 10, 2}, dtype);
}

CPU_TEST("attention on the CPU: keys around a tile, under windows that leave tiles and keys out") {
  for (const int64_t keys : {127, 128, 129, 261}) {
    expect_right({1, 20, keys, 2, 1, 4}, any_of(kFloats), {.causal = any_bool()});
  }
  for (const int64_t window : {1, 5, 130}) {
    expect_right({1, 110, 270, 1, 1, 3, 6}, any_of(kFloats), {.causal = true, .window = window});
  }
}

CPU_TEST("attention on the CPU: widths around a vector and a tile") {
  constexpr std::array kWidths{1, 3, 8, 9, 16, 24, 31, 32, 33, 48, 64, 80};
  for (const int64_t width : kWidths) {
    expect_right({1, 9, 11, 4, 2, width, any_of(kWidths)}, any_of(kFloats));
    expect_right({1, 1, 19, 4, 2, any_of(kWidths), width}, any_of(kFloats));
  }
}

CPU_TEST("attention on the CPU: decoding with every count of rows, and around a split") {
  for (int64_t rows = 1; rows <= 16; ++rows) {
    expect_right({1, 1, any_between(1, 40), 2 * rows, 2, 32}, kFloats[rows / 4 % 4]);
  }
  for (const int64_t keys : {3, 64, 65, 200}) expect_right({1, 4, keys, 8, 2, 32}, any_of(kFloats));
  // Most rows see nothing of the last split.
  expect_right({1, 16, 100, 4, 4, 32}, f32, {.causal = true, .window = 52});
  // Each sequence has its own number of splits.
  expect_right({4, 4, 130, 8, 2, 32}, bf16,
               {.causal = true, .kv_lengths = integers({130, 0, 2, 70}, device)});
}

CPU_TEST("attention on the CPU: a few blocks split their keys") {
  expect_right({1, 17, 1100, 1, 1, 2, 3}, f32);
  expect_right({1, 50, 600, 1, 1, 3, 2}, f64, {.causal = true, .window = 480});
}

CPU_TEST("attention on the CPU: large blocks, and rows too wide for scratch memory [slow]") {
  for (const DType dtype : {bf16, f32, f64}) expect_right({1, 400, 420, 18, 2, 40, 24}, dtype);
  expect_right({1, 18, 20, 1, 1, 30001, 20000}, f64);
  expect_right({1, 8, 20, 2, 1, 70001, 64000}, f32);
}

CPU_TEST("attention on the CPU: the same bits for any number of threads") {
  for (const auto& [sizes, window] : {std::pair{AttentionSizes{1, 300, 300}, 0},
                                      {{1, 300, 300, 1}, 70},
                                      {{1, 20, 1600, 1}, 0},
                                      {{1, 1, 900, 8, 1, 32}, 0}}) {
    const AttentionCase c =
        normal_case(sizes, device, any_bool() ? f32 : bf16, {.causal = true, .window = window});
    const Tensors expected = results_of(c);
    with_each_thread_count([&] {
      const Tensors actual = results_of(c);
      for_each_result([&](size_t i) { expect_same_bits(actual[i], expected[i]); });
    });
  }
}

// A score or a dp that is rounded otherwise in the backward pass would give huge errors.
CPU_TEST("attention on the CPU: one key takes all the weight of huge scores, exactly") {
  for (const int64_t queries : {2, 30}) {
    AttentionCase c = normal_case({1, queries, 150, 1, 1, 32}, device, f32);
    c.q = c.q * 1e15;
    c.k = c.k * 1e15;
    const Tensors expected = reference_results_of(c);
    with_each_vector_level([&] {
      const Tensors actual = results_of(c);
      expect_exact(actual[0], expected[0]);
      for (const int i : {1, 2}) expect_exact(actual[i], zeros_like(actual[i]));
      expect_rounded(actual[3], expected[3]);
    });
  }
}

}  // namespace
}  // namespace backreel::testing
