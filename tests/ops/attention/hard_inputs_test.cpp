#include "tests/ops/attention/attention_testing.h"

namespace backreel::testing {
namespace {

// Scores are exact: `query` * keys[j] from the first feature, plus a small integer from the others.
AttentionCase offset_case(int64_t queries, double query, const Tensor& keys, Device device, DType dtype) {
  AttentionCase c =
      normal_case({.queries = queries, .keys = keys.numel(), .width = 48}, device, dtype, {.causal = true});
  for (Tensor x : {c.q, c.k}) x.copy_(randint(-2, 3, x.shape()));
  c.q.select(3, 0).fill_(query);
  c.k.select(3, 0).copy_(keys.unsqueeze(1));
  c.has_exact_scores = true;
  return c;
}

DEVICE_TEST("attention: scores near 1e4, or all below -1e4") {
  for (const DType dtype : {f16, bf16, f32}) {
    for (const int64_t queries : {1, 70}) {
      // Before the scale, they are beyond the range of f16.
      for (const double query : {288, -288}) {
        expect_like_reference(offset_case(queries, query, full({140}, 256), device, dtype));
      }
    }
  }
}

DEVICE_TEST("attention: scores that climb or fall steeply from tile to tile") {
  for (const DType dtype : {f16, f32}) {
    for (const int64_t queries : {1, 70}) {
      for (const double query : {1, -1, 64, -64}) {
        expect_like_reference(offset_case(queries, query, arange(200), device, dtype));
      }
    }
  }
}

// A GPU folds a small max into the exponent's offset, and subtracts a large one.
DEVICE_TEST("attention: rows with small scores beside rows with large ones") {
  for (const DType dtype : {f16, bf16}) {
    const AttentionCase c = offset_case(140, 0, randint(15, 17, {300}), device, dtype);
    c.q.select(3, 0).copy_(randint(-2, 3, {1, 140, 2}) * randint(16, 25, {1, 140, 2}));
    expect_like_reference(c);
  }
}

DEVICE_TEST("attention: huge scores that tie share the weight evenly") {
  for (const DType dtype : {bf16, f32, f64}) {
    for (const int64_t queries : {1, 70}) {
      for (const double query : {0x1p18, -0x1p18, 0x1p50}) {
        const AttentionCase c = offset_case(queries, query, randint(1, 4, {140}) * 0x1p14, device, dtype);
        c.q.slice(3, 1).zero_();
        expect_like_reference(c);
      }
    }
  }
}

// Were a score to differ between the passes by one ulp, its probability would be infinite, or 0.
DEVICE_TEST("attention: backward finds forward's bits of huge scores that are rounded") {
  for (const int64_t width : {64, 128}) {
    for (const int64_t queries : {1, 200}) {
      AttentionCase c = normal_case({.queries = queries, .keys = 300, .width = width}, device, bf16);
      c = {c.q * 1e5, c.k * 1e5, c.v, ones_like(c.dy), {}};
      with_each_attention_kernel(device, [&] {
        // Each query of the two heads gives all its weight to one key.
        expect_exact(sum(results_of(c)[3].to(f32), 1),
                     full({1, 1, width}, 2.0 * static_cast<double>(queries)));
      });
    }
  }
}

DEVICE_TEST("attention: a huge score that is masked does not drown the others") {
  for (const DType dtype : {f16, f32}) {
    const Tensor keys = zeros({100});
    keys.select(0, 50).fill_(1000);
    AttentionCase c = offset_case(100, 30, keys, device, dtype);
    c.options.window = 10;
    expect_like_reference(c);
  }
}

DEVICE_TEST("attention: a query whose scores all overflow to -inf gives zeros, as in softmax") {
  for (const DType dtype : {bf16, f32, f64}) {
    for (const int64_t queries : {1, 70}) {
      const double huge = dtype == f64 ? 1e200 : 1e30;
      const AttentionCase c = offset_case(queries, huge, full({140}, -huge, {.dtype = f64}), device, dtype);
      with_each_attention_kernel(device, [&] {
        for (const Tensor& result : results_of(c)) expect_zeros(result);
      });
      if (dtype != f64) continue;
      for (const Tensor& result : reference_results_of(c)) expect_zeros(result);
    }
  }
}

DEVICE_TEST("attention: a sum of values beyond the range of f16") {
  AttentionCase c = normal_case({.queries = 3, .keys = 300}, device, f16);
  c.q.zero_();
  c.v.fill_(60000);
  with_each_attention_kernel(device,
                             [&] { expect_exact(attention(c.q, c.k, c.v), full(c.dy.shape(), 60000)); });
}

DEVICE_TEST("attention: causal queries before the first key give zeros, and zero gradients") {
  for (const DType dtype : {bf16, f32}) {
    for (const auto& [queries, keys] : {std::pair{3, 1}, {70, 69}, {200, 5}}) {
      const AttentionCase c =
          normal_case({.queries = queries, .keys = keys}, device, dtype, {.causal = true});
      const int64_t blind = queries - keys;
      expect_like_reference(c);
      with_each_attention_kernel(device, [&] {
        const Tensors results = results_of(c);
        expect_zeros(results[0].slice(1, 0, blind));
        expect_zeros(results[1].slice(1, 0, blind));
      });
    }
  }
}

DEVICE_TEST("attention: an empty cache gives zeros, and zero gradients") {
  for (const DType dtype : kFloats) {
    for (const int64_t queries : {1, 70}) {
      AttentionCase c = normal_case({.batch = 2, .queries = queries, .keys = 70}, device, dtype,
                                    {.causal = any_bool(), .kv_lengths = integers({0, 0}, device)});
      for (const Tensor& x : {c.q, c.k, c.v, c.dy}) x.select(0, 1).fill_(kNan);
      with_each_attention_kernel(device, [&] {
        for (const Tensor& result : results_of(c)) expect_zeros(result);
      });
    }
  }
}

DEVICE_TEST("attention: empty packed sequences, wherever they are") {
  expect_like_reference(normal_case({.queries = 90, .keys = 90}, device, bf16,
                                    {.cu_seqlens = integers({0, 0, 0, 64, 64, 65, 90, 90}, device)}));
}

DEVICE_TEST("attention: NaN or infinity in one packed sequence stays there") {
  for (const DType dtype : {f16, bf16, f32}) {
    for (const double poison : {kNan, kInf}) {
      const AttentionCase c =
          normal_case({.queries = 150, .keys = 150}, device, dtype,
                      {.causal = any_bool(), .cu_seqlens = integers({0, 70, 75, 76, 150}, device)});
      const AttentionCase bad{c.q.clone(), c.k.clone(), c.v.clone(), c.dy.clone(), c.options};
      for (const Tensor& x : {bad.q, bad.k, bad.v, bad.dy}) x.slice(1, 70, 75).fill_(poison);
      with_each_attention_kernel(device, [&] {
        const Tensors expected = results_of(c);
        const Tensors actual = results_of(bad);
        for_each_result([&](size_t i) {
          expect_exact(actual[i].slice(1, 0, 70), expected[i].slice(1, 0, 70));
          expect_exact(actual[i].slice(1, 75), expected[i].slice(1, 75));
        });
      });
    }
  }
}

DEVICE_TEST("attention: NaN or infinity in the cache's unused part is never used") {
  const std::vector<int64_t> lengths{70, 0, 1, 64, 129};
  for (const DType dtype : {f16, bf16, f32}) {
    for (const int64_t queries : {1, 30}) {
      const AttentionCase c = normal_case({.batch = 5, .queries = queries, .keys = 140}, device, dtype,
                                          {.causal = any_bool(), .kv_lengths = integers(lengths, device)});
      const AttentionCase bad{c.q, c.k.clone(), c.v.clone(), c.dy, c.options};
      const auto unused = [&](const Tensor& x, int64_t row) {
        return x.select(0, row).slice(0, lengths[row]);
      };
      for (int64_t row = 0; row < 5; ++row) {
        for (const Tensor& x : {bad.k, bad.v}) unused(x, row).fill_(row == 2 ? kInf : kNan);
      }
      with_each_attention_kernel(device, [&] {
        const Tensors expected = results_of(c);
        const Tensors actual = results_of(bad);
        for_each_result([&](size_t i) { expect_exact(actual[i], expected[i]); });
        for (int64_t row = 0; row < 5; ++row) {
          expect_zeros(unused(actual[2], row));
          expect_zeros(unused(actual[3], row));
        }
      });
    }
  }
}

DEVICE_TEST("attention: NaN in keys before every window, or in queries before the first key, is never used") {
  for (const DType dtype : {bf16, f32}) {
    for (const auto& [queries, keys] : {std::pair{70, 260}, {260, 150}}) {
      const AttentionCase c =
          normal_case({.queries = queries, .keys = keys}, device, dtype, {.causal = true, .window = 40});
      const AttentionCase bad{c.q.clone(), c.k.clone(), c.v.clone(), c.dy.clone(), c.options};
      for (const Tensor& x : {bad.k, bad.v}) x.slice(1, 0, std::max(keys - queries - 39, 0)).fill_(kNan);
      for (const Tensor& x : {bad.q, bad.dy}) x.slice(1, 0, std::max(queries - keys, 0)).fill_(kNan);
      with_each_attention_kernel(device, [&] {
        const Tensors expected = results_of(c);
        const Tensors actual = results_of(bad);
        for_each_result([&](size_t i) { expect_exact(actual[i], expected[i]); });
      });
    }
  }
}

DEVICE_TEST("attention: NaN in a query or a key reaches the rows that use it, and no other group or batch") {
  for (const DType dtype : {bf16, f32}) {
    for (const int64_t queries : {1, 70}) {
      const AttentionCase c =
          normal_case({.batch = 2, .queries = queries, .keys = 140, .heads = 4, .groups = 2}, device, dtype);
      c.q.select(0, 0).select(0, 0).select(0, 1).select(0, 3).fill_(kNan);
      c.k.select(0, 1).select(0, 100).select(0, 1).select(0, 3).fill_(kNan);
      const Tensors expected = reference_results_of(c);
      with_each_attention_kernel(device, [&] {
        const Tensors actual = results_of(c);
        for_each_result([&](size_t i) { expect_same_bits(abs(actual[i]) < kInf, abs(expected[i]) < kInf); });
      });
    }
  }
}

DEVICE_TEST("attention: 9 heads on 3, of width 80, at lengths 1, 127 and 129") {
  for (const int64_t length : {1, 127, 129}) {
    expect_like_reference(
        normal_case({.queries = length, .keys = length, .heads = 9, .groups = 3, .width = 80}, device, bf16,
                    {.causal = true}));
  }
}

// Tensor cores truncate as they accumulate. Over this many terms of one sign, that would take about 1e-3 from
// every sum. Roundings to nearest cancel in the mean.
GPU_TEST("attention: sums of 200000 terms of one sign have no bias [slow]") {
  constexpr int64_t kTerms = 200000;
  const Options like{.dtype = f16, .device = device};
  const auto positive = [&](int64_t length) {
    return 1 + rand({2, 64}, like) + rand({1, length, 2, 64}, like);
  };
  const auto expect_no_bias = [](const Tensor& actual, const Tensor& expected) {
    const Tensor errors = (actual.to(Device::cpu()).to(f64) / expected) - 1;
    CHECK(std::abs(mean(errors).item<double>()) < 0x1p-12);
    CHECK(max(abs(errors)).item<double>() < 0x1p-9);
  };

  const Tensor q = zeros({1, 130, 2, 64}, like);
  const Tensor v = positive(kTerms);
  const Tensor expected_out = reference::attention(q.slice(1, 0, 1), v, v);
  with_each_attention_kernel(device, [&] {
    for (const int64_t queries : {1, 130}) {
      expect_no_bias(attention(q.slice(1, 0, queries), v, v), expected_out);
    }
  });

  // The values cancel, so each key's ds has the sign of its value.
  const Tensor half = positive(8) / 128;
  const AttentionCase c{
      positive(kTerms), zeros({1, 16, 2, 64}, like), cat({half, -half}, 1), positive(kTerms), {}};
  const reference::AttentionGrads expected = reference::attention_backward(c.dy, c.q, c.k, c.v);
  with_each_attention_kernel(device, [&] {
    const Tensors actual = results_of(c);
    expect_no_bias(actual[2], expected.dk);
    expect_no_bias(actual[3], expected.dv);
  });
}

// Sized for an 80 GB card. The tokens form blocks, and with a short window the middle of a block has the same
// results whether the blocks are one sequence, packed sequences or a batch.
GPU_TEST("attention: a narrow v beside a wide k reads nothing before its tensor [slow]") {
  // Half of v's tile lies outside it. Its rows span 800 MiB, and as much before them is most likely unmapped.
  constexpr int64_t kTokens = 200;
  empty_cache(device);
  const AttentionCase c =
      normal_case({.queries = kTokens, .keys = kTokens, .width = 128, .value_width = 64}, device, bf16);
  Tensor spread = empty({1, kTokens, 1, 1 << 21}, c.v.options()).slice(3, 0, 64);
  spread.copy_(c.v);
  with_each_attention_kernel(
      device, [&] { expect_same_bits(attention(c.q, c.k, spread), attention(c.q, c.k, c.v)); });
}

GPU_TEST("huge: attention [slow]") {
  constexpr int64_t kBlocks = (int64_t{1} << 18) + 16;
  constexpr int64_t kBlock = 64;
  constexpr int64_t kWindow = 16;
  const Shape blocks{kBlocks, kBlock, 2, 64};
  const Tensor storage = normal({kBlocks + 3, kBlock, 2, 64}, device, bf16);
  const auto case_of = [&](const std::function<Tensor(const Tensor&)>& arrange, const Tensor& cu_seqlens) {
    const auto input = [&](int64_t shift) { return arrange(storage.slice(0, shift, shift + kBlocks)); };
    return AttentionCase{input(0),
                         input(1),
                         input(2),
                         input(3),
                         {.causal = true, .window = kWindow, .cu_seqlens = cu_seqlens}};
  };
  const Tensor sampled = sampled_rows(kBlocks);
  const auto sample = [&](const Tensor& x) { return index_select(x.reshape(blocks), 0, sampled); };
  const auto middle = [](const Tensor& x) { return x.slice(1, kWindow, kBlock - kWindow); };
  const AttentionCase small = case_of(sample, {});
  const Tensors expected = reference_results_of(small);
  const Tensors tolerances = tolerances_of(small, expected);

  // A typical row's squares add up to about 8.
  const auto count_rows_apart = [&](const Tensor& actual, const Tensor& plain) {
    int64_t count = 0;
    for (int64_t start = 0; start < kBlocks; start += kBlocks / 16) {
      const auto part = [&](const Tensor& x) {
        return x.reshape(blocks).slice(0, start, start + (kBlocks / 16));
      };
      const Tensor allowed = 0.25 + 1e-3 * sum(square(part(plain)), 3);
      count += sum(~(sum(square(part(actual) - part(plain)), 3) <= allowed)).item<int64_t>();
    }
    return count;
  };
  const auto in_one_row = [](const Tensor& x) { return x.reshape({1, -1, 2, 64}); };
  for (const AttentionCase& c : {case_of(std::identity{}, {}), case_of(in_one_row, {}),
                                 case_of(in_one_row, arange(kBlocks + 1, {.device = device}) * kBlock)}) {
    INFO("q ", printed(c.q.shape()), ", packed ", c.options.cu_seqlens.defined());
    const Tensors actual = results_of(c);
    const detail::Override forced(detail::kernel_override.choice, detail::KernelChoice::plain);
    const Tensors plain = results_of(c);
    for_each_result([&](size_t i) {
      expect_within(middle(sample(actual[i])), middle(expected[i]), middle(tolerances[i]));
      CHECK(count_rows_apart(actual[i], plain[i]) == 0);
    });
  }
}

}  // namespace
}  // namespace backreel::testing
