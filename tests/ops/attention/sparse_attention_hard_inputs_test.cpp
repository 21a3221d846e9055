#include "tests/ops/attention/sparse_attention_testing.h"

namespace backreel::testing {
namespace {

// Scores are exact: `query` * keys[j] from the last feature, which is not among the values, plus a small
// integer from the others.
SparseCase offset_case(const SparseCases& cases, double query, const Tensor& keys, DType dtype) {
  SparseCase c = cases.make({.queries = 3, .keys = keys.numel()}, keys.numel(), dtype);
  for (Tensor x : {c.q, c.k}) x.copy_(randint(-2, 3, x.shape()));
  c.q.select(3, -1).fill_(query);
  c.k.select(3, -1).copy_(keys.unsqueeze(1));
  c.has_exact_scores = true;
  return c;
}

// The results of `bad` have the values of those of `c`.
void expect_no_effect(const SparseCase& bad, const SparseCase& c,
                      const std::function<void(const Tensors&)>& inspect) {
  with_each_sparse_kernel(c.q.device(), [&] {
    const Tensors expected = results_of(c);
    const Tensors actual = results_of(bad);
    for_each_result([&](size_t i) { expect_exact(actual[i], expected[i]); });
    inspect(actual);
  });
}

SPARSE_TEST("scores near 1e4, or all below -1e4") {
  for (const DType dtype : cases.dtypes()) {
    // Before the scale, they are beyond the range of f16.
    for (const double query : {1, -1}) {
      expect_like_reference(
          offset_case(cases, query * (cases.is_deepseek ? 960 : 288), full({140}, 256), dtype));
    }
  }
}

SPARSE_TEST("scores that climb or fall from tile to tile") {
  for (const double query : {1, -1, 64, -64}) {
    const SparseCase c = offset_case(cases, query, arange(200), f16);
    c.indices.slice(1, 0, 2).copy_(arange(200));
    // Every other head goes the other way.
    for (int64_t head = 0; head < c.q.size(2); head += 2) {
      c.q.select(1, 1).select(1, head).select(1, -1).fill_(-query);
    }
    expect_like_reference(c);
  }
}

SPARSE_TEST("huge scores that tie share the weight evenly") {
  for (const double query : {0x1p18, -0x1p18, 0x1p50}) {
    const SparseCase c = offset_case(cases, query, randint(1, 4, {140}) * 0x1p14, bf16);
    c.q.slice(3, 0, -1).zero_();
    expect_like_reference(c);
  }
}

// Were a score to differ between the passes by one ulp, its probability would be infinite, or 0.
SPARSE_TEST("backward finds forward's bits of huge scores that are rounded") {
  SparseCase c = cases.make({.queries = 4, .keys = 140}, 140);
  c.q = c.q * 1e5;
  c.k = c.k * 1e5;
  c.v = c.values();
  c.dy.fill_(1);
  c.indices.copy_(arange(140));
  with_each_sparse_kernel(device, [&] {
    // Each head gives all its weight to one key.
    expect_exact(sum(results_of(c)[3].to(f32), 1),
                 full({1, 1, c.dy.size(3)}, 4.0 * static_cast<double>(c.q.size(2))));
  });
}

SPARSE_TEST("a score that overflows to -inf has no weight") {
  // The first tiles have no other score.
  const Tensor keys = where(arange(200) < 130, full({200}, -1e30), 0);
  const SparseCase c = offset_case(cases, 1e30, keys, bf16);
  c.indices.slice(1, 0, 2).copy_(arange(200));
  expect_like_reference(c);
}

SPARSE_TEST("a key whose infinite feature scores -inf has zero gradients") {
  SparseCase c = offset_case(cases, 1, where(arange(70) == 5, full({70}, -kInf), 0), bf16);
  c.indices.copy_(arange(70));
  with_each_sparse_kernel(device, [&] {
    const Tensors results = results_of(c);
    expect_zeros(results[2].select(1, 5));
    expect_zeros(results[3].select(1, 5));
  });
}

SPARSE_TEST("a query whose scores are all -inf gives zeros, and zero gradients") {
  const SparseCase c = offset_case(cases, 1e30, full({140}, -1e30), bf16);
  with_each_sparse_kernel(device, [&] {
    for (const Tensor& result : results_of(c)) expect_zeros(result);
  });
}

SPARSE_TEST("a query with no index gives zeros, and zero gradients whatever its q and dy hold") {
  for (const DType dtype : cases.dtypes()) {
    const SparseCase c = cases.make({.queries = 7, .keys = 90}, 140, dtype);
    constexpr std::array kEmpty{0, 3, 4, 6};
    for (const int64_t query : kEmpty) c.indices.select(1, query).fill_(-1);
    expect_like_reference(c);
    const SparseCase bad = c.clone();
    for (const int64_t query : kEmpty) {
      for (const Tensor& x : {bad.q, bad.dy}) x.select(1, query).fill_(query == 4 ? kInf : kNan);
    }
    expect_no_effect(bad, c, [&](const Tensors& results) {
      for (const int64_t query : kEmpty) {
        expect_zeros(results[0].select(1, query));
        expect_zeros(results[1].select(1, query));
      }
    });
  }
}

// A kernel that read padding as the first key or the last, with no weight, would give NaN.
SPARSE_TEST("NaN or infinity in keys that no list names is never used") {
  for (const DType dtype : cases.dtypes()) {
    SparseCase c = cases.make({.batch = 2, .queries = 2, .keys = 91}, 100, dtype);
    const Tensor lists = any_lists(c.indices.shape(), 45, device);
    c.indices = where(lists < 0, lists, (2 * lists) + 1);
    const Tensor even = arange(0, 91, 2);
    const SparseCase bad = c.clone();
    for (int64_t key = 0; key < 91; key += 2) {
      for (const Tensor& x : {bad.k, bad.values()}) x.select(1, key).fill_(key % 8 == 4 ? kInf : kNan);
    }
    expect_no_effect(bad, c, [&](const Tensors& results) {
      for (const size_t i : {2, 3}) expect_zeros(index_select(results[i], 1, even));
    });
  }
}

SPARSE_TEST("NaN in a query or a key reaches the rows that use it, and no others") {
  const SparseCase c = cases.make({.batch = 2, .queries = 4, .keys = 200, .groups = 2}, 70);
  c.q.select(0, 0).select(0, 1).select(0, 0).select(0, -1).fill_(kNan);
  c.k.select(0, 1).select(0, 100).select(0, 1).select(0, -1).fill_(kNan);
  c.indices.select(1, 2).select(2, 66).fill_(100);
  const Expectation reference(c);
  const Tensors expected = c.folds() ? folded(reference.results()) : reference.results();
  with_each_sparse_kernel(device, [&] {
    const Tensors actual = results_of(c);
    for_each_result([&](size_t i) { expect_same_bits(abs(actual[i]) < kInf, abs(expected[i]) < kInf); });
  });
}

GPU_TEST(
    "sparse_attention at DeepSeek's shape: small gradients do not underflow on their way in f16 [slow]") {
  SparseCase c = deepseek_case({.queries = 256, .keys = 2048, .heads = 16}, 2048, device, f16);
  c.dy = c.dy * 1e-3;
  const Tensors expected = results_of(SparseCase{c.q.to(f32), c.k.to(f32), {}, c.dy.to(f32), c.indices});
  with_each_sparse_kernel(device, [&] {
    const Tensors actual = results_of(c);
    for (const int i : {1, 2}) CHECK(error_ratio(actual[i].to(f32), expected[i]) < 2e-3);
  });
}

SPARSE_TEST("a sum of values beyond the range of f16") {
  SparseCase c = cases.make({.queries = 2, .keys = 90}, 300, f16);
  c.q.zero_();
  c.values().fill_(60000);
  with_each_sparse_kernel(device, [&] {
    expect_exact(sparse_attention(c.q, c.k, c.values(), c.indices), full(c.dy.shape(), 60000));
  });
}

// With lists at random, with key 0 once in each, and with key 0 in every slot.
void for_each_contention(const SparseCase& c, const std::function<void(const SparseCase&)>& body) {
  for (const int64_t slots : {int64_t{0}, int64_t{1}, c.indices.size(3)}) {
    INFO(slots, " slots list key 0");
    c.indices.slice(3, 0, slots).fill_(0);
    body(c);
  }
}

void expect_twenty_runs_alike(const SparseCase& c) {
  const Tensors first = results_of(c);
  for (int run = 1; run < 20; ++run) {
    const Tensors again = results_of(c);
    for_each_result([&](size_t i) { CHECK(sum(again[i] != first[i]).item<int64_t>() == 0); });
  }
}

SPARSE_TEST("every query lists the same key, and twenty runs give the same bits") {
  for_each_contention(cases.make({.queries = cases.is_deepseek ? 8 : 60, .keys = 90}, 70),
                      [](const SparseCase& c) {
                        expect_like_reference(c);
                        expect_twenty_runs_alike(c);
                      });
}

GPU_TEST(
    "sparse_attention at DeepSeek's shape: the same bits in twenty runs, with many more lists than SMs "
    "[slow]") {
  const detail::Override chunked(detail::kernel_override.chunk_bytes, std::optional(int64_t{512} << 20));
  for_each_contention(deepseek_case({.queries = 1500, .keys = 3000, .heads = 128}, 700, device, bf16),
                      expect_twenty_runs_alike);
}

// Sized for an 80 GB card. A few queries have the last keys to themselves, so that the reference can check
// those keys' gradients too.
GPU_TEST("huge: sparse_attention at DeepSeek's shape [slow]") {
  constexpr int64_t kQueries = 29184;
  constexpr int64_t kCount = 2048;
  constexpr int64_t kCommonKeys = 29000;
  constexpr int64_t kOwnKeys = 3768;
  SparseCase c =
      deepseek_case({.queries = kQueries, .keys = kCommonKeys + kOwnKeys, .heads = 128}, 0, device, bf16);
  REQUIRE(c.q.numel() > int64_t{1} << 31);
  c.indices = any_lists({1, kQueries, 1, kCount}, kCommonKeys, device);
  std::vector<int64_t> sampled{0, kQueries - 1};
  for (int64_t part = 0; part < 6; ++part) {
    sampled.push_back((part * kQueries / 6) + any_between(1, (kQueries / 6) - 2));
  }
  const auto sample = [&](const Tensor& x) { return index_select(x, 1, tensor(sampled)); };
  const auto own = [](const Tensor& x) { return x.slice(1, kCommonKeys); };
  const Tensor lists = any_lists({1, std::ssize(sampled), 1, kCount}, kOwnKeys, device);
  for (int64_t i = 0; i < lists.size(1); ++i) {
    c.indices.select(1, sampled[i]).copy_(where(lists < 0, lists, lists + kCommonKeys).select(1, i));
  }

  const Tensors actual = results_of(c);
  Expectation({sample(c.q), own(c.k), {}, sample(c.dy), lists})
      .check({sample(actual[0]), sample(actual[1]), own(actual[2]), own(actual[3])});

  const detail::Override forced(detail::kernel_override.choice, detail::KernelChoice::plain);
  const Tensors plain = results_of(c);
  for_each_result([&](size_t i) {
    int64_t rows_apart = 0;
    for (int64_t start = 0; start < plain[i].size(1); start += 2048) {
      const auto part = [&](const Tensor& x) { return x.slice(1, start, start + 2048).to(f32); };
      const Tensor allowed = 1e-3 * sum(square(part(plain[i])), 3);
      rows_apart += sum(~(sum(square(part(actual[i]) - part(plain[i])), 3) <= allowed)).item<int64_t>();
    }
    CHECK(rows_apart == 0);
  });
}

}  // namespace
}  // namespace backreel::testing
