#include "ops/topk/indexer_chunks.h"
#include "tests/ops/topk/indexer_inputs.h"

namespace backreel::testing {
namespace {

using detail::kernel_override;
using detail::Override;

struct Windows {
  Tensor starts, ends;
};

// The last query sees the last key.
Tensor causal_ends(const IndexerInputs& in) {
  const int64_t queries = in.q.size(1);
  const auto first_end = static_cast<double>(in.k.size(1) - queries + 1);
  return (arange(queries, {.dtype = i64}) + first_end).expand({in.q.size(0), queries});
}

// Open, causal, sliding, open at the end, empty, and random: reversed and out of range too.
std::vector<Windows> each_kind_of_windows(const IndexerInputs& in) {
  const Tensor causal = causal_ends(in);
  const auto random = [&] { return randint(-5, in.k.size(1) + 5, causal.shape()); };
  std::vector<Windows> kinds{
      {}, {{}, causal}, {causal - 11, causal}, {random(), {}}, {causal, causal}, {random(), random()}};
  for (Windows& windows : kinds) {
    for (Tensor* bounds : {&windows.starts, &windows.ends}) {
      if (bounds->defined()) *bounds = any_index_form(*bounds, in.q.device());
    }
  }
  return kinds;
}

Tensor selected(const IndexerInputs& in, const Windows& windows, int64_t count) {
  return indexer_topk(in.q, in.k, in.weights, windows.starts, windows.ends, count);
}

// In one chunk, in chunks of one row, and in some between.
void expect_selection_of_scores(const IndexerInputs& in, int64_t count) {
  INFO(in.name(), ", count ", count);
  const Tensor scores = in.scores();
  const int64_t row_bytes = 8 * (in.k.size(1) + 32 + in.q.size(2));
  for (const Windows& windows : each_kind_of_windows(in)) {
    const Tensor expected = topk_selector(scores, windows.starts, windows.ends, count);
    expect_same_bits(selected(in, windows, count), expected);
    for (const int64_t rows : {int64_t{0}, any_between(1, in.q.size(1)), 2 * in.q.size(1)}) {
      const Override chunks(kernel_override.chunk_bytes, rows * row_bytes);
      expect_same_bits(selected(in, windows, count), expected);
    }
  }
}

// Beyond the result.
size_t peak_scratch(const IndexerInputs& in, const Windows& windows, int64_t count) {
  reset_peak_memory(in.q.device());
  const Tensor found = selected(in, windows, count);
  const MemoryStats stats = memory_stats(in.q.device());
  return stats.peak_bytes - stats.live_bytes;
}

DEVICE_TEST("indexer_topk: a case by hand") {
  // Each query's scores are 3, 0, 5, 0, 4.
  const IndexerInputs in{ones({1, 3, 1, 1}, {.device = device}), floats({3, -1, 5, -2, 4}, {1, 5, 1}, device),
                         ones({1, 3, 1}, {.device = device})};
  const Tensor found = selected(in, {tensor({0, 1, 2}, {1, 3}), tensor({9, 4, 3}, {1, 3})}, 2);
  expect_same_bits(found, tensor({2, 4, 1, 2, 2, -1}, {1, 3, 1, 2}));
}

DEVICE_TEST("indexer_topk: it is topk_selector of the scores, for any chunks and windows") {
  for_each_seed(20, [&] {
    expect_selection_of_scores(IndexerInputs::any(device).in_any_layout(), any_between(1, 30));
  });
  expect_selection_of_scores(IndexerInputs::of({2, 20, 4500, 2, 3}, device, f32), 100);
}

GPU_TEST("indexer_topk: the Hopper kernel's shapes") {
  for_each_hopper_case(device, [](const IndexerInputs& in) {
    with_each_indexer_kernel([&] { expect_selection_of_scores(in, 7); });
  });
}

DEVICE_TEST("indexer_topk: ties, NaN and infinities, against the reference") {
  for (const int64_t heads : {2, 32}) {
    const IndexerInputs in = IndexerInputs::of({2, 11, 90, heads, 8}, device, f16).truncated();
    in.k.select(1, 85).fill_(kNan);
    in.k.select(1, 7).select(1, 0).fill_(kInf);
    in.q.select(1, 3).fill_(1);
    in.weights.select(1, 3).fill_(-1);
    in.weights.select(1, 5).fill_(0);
    for (const auto& [starts, ends] : each_kind_of_windows(in)) {
      expect_same_bits(selected(in, {starts, ends}, 9),
                       reference::indexer_topk(in.q, in.k, in.weights, starts, ends, 9));
    }
  }
}

DEVICE_TEST("indexer_topk: copies of a key tie wherever they lie") {
  IndexerInputs in = IndexerInputs::of({1, 9, 800, 32, 24}, device, bf16);
  in.k = in.k.slice(1, 0, 1).expand(in.k.shape()).contiguous();
  const Tensor starts = randint(0, 700, {1, 9});
  const Tensor expected = (starts.reshape({1, 9, 1, 1}) + arange(5, {.dtype = i64})).to(i32);
  with_each_kernel(device, [&] { expect_same_bits(selected(in, {starts, {}}, 5), expected); });
}

DEVICE_TEST("indexer_topk: empty sizes") {
  for (const IndexerSizes& sizes : {IndexerSizes{0, 2, 3, 2, 4},
                                    {2, 0, 3, 2, 4},
                                    {2, 2, 0, 2, 4},
                                    {2, 2, 3, 0, 4},
                                    {2, 2, 3, 2, 0},
                                    {2, 2, 3, 2, 4}}) {
    const IndexerInputs in = IndexerInputs::of(sizes, device, f32);
    for (const int64_t count : {0, 2, 4}) {
      expect_same_bits(selected(in, {}, count),
                       reference::indexer_topk(in.q, in.k, in.weights, {}, {}, count));
    }
  }
}

TEST_CASE("indexer_topk: chunks are even, and whole batch rows or multiples of 8 queries") {
  const auto rows_of_chunks = [](int64_t batch, int64_t queries, int64_t max_rows) {
    std::vector<int64_t> rows;
    detail::QueryChunks(batch, queries, max_rows).for_each([&](const detail::QueryChunk& chunk) {
      rows.push_back(chunk.batches.size() * chunk.queries.size());
    });
    return rows;
  };
  CHECK(rows_of_chunks(1, 100, 99) == std::vector<int64_t>{56, 44});
  CHECK(rows_of_chunks(2, 20, 15) == std::vector<int64_t>{8, 8, 4, 8, 8, 4});
  CHECK(rows_of_chunks(1, 10, 7) == std::vector<int64_t>{5, 5});
  CHECK(rows_of_chunks(6, 3, 17) == std::vector<int64_t>{9, 9});
  CHECK(rows_of_chunks(1, 2, 0) == std::vector<int64_t>{1, 1});
}

DEVICE_TEST("indexer_topk: a chunk's scores and copies stay within the budget") {
  IndexerInputs in = IndexerInputs::of({2, 300, 500, 16, 16}, device, bf16);
  in.q = in.q.transpose(2, 3);
  in.weights = in.weights.to(bf16);
  for (const size_t budget : {50'000, 270'000, 1'000'000}) {
    const Override chunks(kernel_override.chunk_bytes, budget);
    const size_t peak = peak_scratch(in, {}, 4);
    CHECK(peak <= budget);
    CHECK(peak > budget / 2);
  }
}

CPU_TEST("indexer_topk: its scratch memory is at most 8 MiB") {
  const IndexerInputs in = IndexerInputs::of({1, 4000, 4000, 1, 1}, device, f32);
  const Tensor ends = causal_ends(in);
  CHECK(peak_scratch(in, {ends - 8, ends}, 4) <= size_t{8} << 20);
}

GPU_TEST("indexer_topk: its scratch memory is at most 512 MiB [slow]") {
  // Many rows, few rows that top-k splits, one row at a time, and copies of all the inputs.
  for (const IndexerSizes& sizes : {IndexerSizes{1, 28672, 32768, 64, 8},
                                    {1, 56, 1 << 22, 32, 8},
                                    {1, 2, 110'000'000, 1, 1},
                                    {64, 2000, 3000, 64, 64}}) {
    IndexerInputs in = IndexerInputs::of(sizes, device, bf16);
    if (sizes.batch > 1) {
      in = {in.q.transpose(2, 3), in.k.transpose(1, 2).contiguous().transpose(1, 2), in.weights.to(bf16)};
    }
    INFO(in.name());
    const size_t peak = peak_scratch(in, {{}, causal_ends(in)}, 2048);
    CHECK(peak <= size_t{512} << 20);
    CHECK(peak >= size_t{256} << 20);
  }
}

GPU_TEST("indexer_topk: 64 heads of 128 on a long causal sequence [slow]") {
  constexpr int64_t kLength = 33001;
  constexpr int64_t kCount = 2048;
  constexpr int64_t kSlice = 2000;
  const IndexerInputs in = IndexerInputs::of({1, kLength, kLength, 64, 128}, device, bf16);
  const Tensor ends = causal_ends(in).to(device);
  const Tensor found = selected(in, {{}, ends}, kCount);

  for (int64_t first = 0; first < kLength; first += kSlice) {
    INFO("from row ", first);
    const int64_t end = std::min(first + kSlice, kLength);
    const IndexerInputs part{in.q.slice(1, first, end), in.k.slice(1, 0, end),
                             in.weights.slice(1, first, end)};
    const Tensor scores = part.scores();
    // The scores' standard deviation is about 64.
    CHECK(max(abs(scores - with_plain_kernels([&] { return part.scores(); }))).item<double>() < 0.01);
    expect_same_bits(found.slice(1, first, end),
                     topk_selector(scores, {}, ends.slice(1, first, end), kCount));
  }

  const Tensor rows = cat({randint(0, kLength, {30}), integers({0, kLength - 1}, Device::cpu())}, 0);
  const auto sampled = [&](const Tensor& x) { return index_select(x, 1, rows); };
  const IndexerInputs sample{sampled(in.q), in.k, sampled(in.weights)};
  expect_rounded(sample.scores(), sample.expected_scores());
  expect_same_bits(sampled(found), reference::topk_selector(sample.scores(), {}, sampled(ends), kCount));
}

DEVICE_TEST("indexer_topk: bad arguments") {
  const IndexerInputs in = IndexerInputs::of({2, 3, 5, 4, 8}, device, f32);
  const Tensor bounds = zeros({2, 3}, {.dtype = i64});
  EXPECT_ERROR(selected({in.q, in.k.slice(2, 0, 7), in.weights}, {}, 1),
               "indexer_topk: q must be [B, T, H, D]");
  EXPECT_ERROR(selected(in, {}, -1), "count must be 0 or more, but is -1");
  EXPECT_ERROR(selected(in, {}, int64_t{1} << 60), "overflows");
  EXPECT_ERROR(selected(in, {bounds.select(0, 0), {}}, 1), "starts must be [2,3] for q");
  EXPECT_ERROR(selected(in, {{}, bounds.to(f32)}, 1), "ends must be i32 or i64");
  const Tensor too_many = in.k.slice(1, 0, 1).expand({2, (int64_t{1} << 31) + 1, 8});
  EXPECT_ERROR(selected({in.q, too_many, in.weights}, {}, 1), "S must be at most 2^31");
}

}  // namespace
}  // namespace backreel::testing
