#include "core/runtime/backends.h"
#include "cuda/topk/sample.h"
#include "ops/topk/topk_params.h"
#include "tests/ops/topk/topk_expectations.h"

// White-box cases for the GPU's top-k kernels. Those that are hard for any filter run on the CPU too.
namespace backreel::testing {
namespace {

constexpr std::array kFilteredFloats{f32, bf16, f16};

Tensor as_scores(const Tensor& rows) { return rows.reshape({1, -1, rows.size(-1), 1}); }

Tensor positions(int64_t length, Device device) { return arange(length, {.dtype = f32, .device = device}); }

constexpr int64_t kSampledLength = 65536;

// 1 at the sampled positions of a whole, aligned row of that length, for either size of sample.
Tensor sampled_positions(Device device) {
  std::vector<double> is_sampled(kSampledLength);
  for (const int size : {1024, 2048}) {
    const detail::gpu::topk::Sample sample({0, kSampledLength}, 0, size);
    for (int i = 0; i < sample.size(); ++i) is_sampled[sample.position(i)] = 1;
  }
  return floats(is_sampled, {kSampledLength}, device);
}

// Both ops, both directions and both orders.
void expect_every_search_right(const Tensor& rows, int64_t k, Where where = Where::current()) {
  expect_selection_like_reference(as_scores(rows), {}, {}, k, where);
  expect_topk_like_reference(rows, k, {}, where);
  expect_topk_like_reference(-rows, k, {.largest = false, .sorted = false}, where);
}

GPU_TEST("top-k kernels: lengths around each size of short row") {
  for (const int64_t longest : {32, 128, 256, 512, 1024, 2048, 4096}) {
    for (const int64_t length : {longest - 1, longest, longest + 1}) {
      expect_every_search_right(any_scores({9, length}, device, any_of(kFilteredFloats)), any_between(1, 30));
    }
  }
}

DEVICE_TEST("top-k kernels: a long row, alone and in row sets") {
  for (const int64_t groups : {1, 2, 3, 4}) {
    const Tensor scores = normal({1, 1, 9001, groups}, device, groups % 2 == 0 ? bf16 : f32);
    expect_selection_like_reference(scores, integers({77}, device).unsqueeze(0), {}, 300);
  }
  expect_topk_like_reference(normal({33001}, device), 500, {});
}

DEVICE_TEST("top-k kernels: rows that are filtered, take turns, or are too short to filter") {
  const Tensor ends = integers({12000, 100, 7800, 7799, 11999, 0, 9000}, device).unsqueeze(0);
  for (const DType dtype : {f16, f64}) {
    const Tensor scores = normal({1, 7, 12000, 1}, device, dtype);
    expect_selection_like_reference(scores, {}, ends, 1300);
    // Thousands of ties at the threshold.
    expect_selection_like_reference(scores.to(i32).to(dtype), {}, ends, 1300);
  }
}

GPU_TEST("top-k kernels: many long rows [slow]") {
  for (const DType dtype : kFilteredFloats) {
    for (const int64_t length : {4501, 33003}) {
      const Tensor rows = any_scores({300, length}, device, dtype);
      expect_selection_like_reference(as_scores(rows), {}, randint(0, 2 * length, {1, 300}),
                                      any_between(1, 1000));
      expect_topk_like_reference(rows, any_between(1, 200), {.largest = false});
    }
    expect_selection_like_reference(any_scores({1, 300, 4501, 4}, device, dtype), {}, {},
                                    any_between(1, 300));
  }
}

DEVICE_TEST("top-k kernels: any short rows [slow]") {
  for_each_seed(150, [&] {
    const int64_t length = any_between(1, int64_t{1} << any_between(3, 12));
    const int64_t rows = any_between(1, 20);
    const Tensor scores =
        any_scores({1, rows, length, any_bool() ? 1 : any_between(2, 5)}, device, any_of(kFilteredFloats));
    const int64_t k = any_between(1, any_bool() ? length : std::min<int64_t>(length, 16));
    const Tensor starts = randint(-length, length, {1, rows});
    expect_selection_like_reference(scores, starts, starts + randint(0, 3 * length, {1, rows}), k);
    expect_topk_like_reference(scores, k, {.dim = 2, .largest = any_bool(), .sorted = any_bool()});
  });
}

DEVICE_TEST("top-k kernels: any long rows [slow]") {
  for_each_seed(100, [&] {
    const int64_t length = any_between(4097, int64_t{1} << any_between(13, 17));
    const int64_t rows = any_between(1, 3);
    const Tensor scores =
        any_scores({1, rows, length, any_bool() ? 1 : any_between(2, 5)}, device, any_of(kFilteredFloats));
    const int64_t k = any_between(1, std::min(length, int64_t{1} << any_between(1, 15)));
    const Tensor starts = randint(-length, length, {1, rows});
    const Tensor sizes = randint(0, any_bool() ? 3 * length : 2 * k, {1, rows});
    expect_selection_like_reference(scores, starts, starts + sizes, k);
    expect_topk_like_reference(scores, k, {.dim = 2, .largest = any_bool(), .sorted = any_bool()});
  });
}

DEVICE_TEST("top-k kernels: k up to the length [slow]") {
  const Tensor rows = normal({2, 40000}, device);
  for (const int64_t k : {1, 4096, 9000, 13900, 16000, 39999, 40000}) expect_every_search_right(rows, k);
  expect_every_search_right(rows.slice(1, 0, 23000), 22999);
  expect_every_search_right(rows.slice(1, 0, 4096), 4096);
}

DEVICE_TEST("top-k kernels: sorted output around each size at which the sort changes [slow]") {
  for (const int64_t size : {8, 16, 96, 128, 256, 512, 2048, 4096, 8192, 32768}) {
    for (const int64_t k : {size - 1, size, size + 1}) {
      const Tensor rows = any_scores({5, k + any_between(0, 3)}, device, any_of(kFloats));
      expect_topk_like_reference(rows, k, {.largest = any_bool()});
    }
  }
}

DEVICE_TEST("top-k kernels: rows that fill the buffer again and again") {
  constexpr int64_t kLength = 20000;
  const Tensor rising = positions(kLength, device);
  const Tensor steps = (rising / 5000).to(i32).to(f32);
  const Tensor all_nan = full({kLength}, kNan, {.device = device});
  const Tensor all_infinite = full({kLength}, kInf, {.device = device});
  const Tensor rows = cat({rising, steps, all_nan, all_infinite, -all_infinite}, 0).reshape({-1, kLength});
  expect_every_search_right(rows, 500);
  // As groups, they fill at different times.
  expect_selection_like_reference(rows.transpose(0, 1).reshape({1, 1, kLength, -1}), {}, {}, 500);
}

DEVICE_TEST("top-k kernels: periodic rows [slow]") {
  for_each_seed(24, [&] {
    const int64_t length = any_bool() ? 65536 : any_between(30000, 70000);
    const int64_t period = any_bool() ? int64_t{1} << any_between(1, 12) : any_between(2, 3000);
    const Tensor pattern = normal({2, 1, period}, device).expand({2, (length / period) + 1, period});
    const Tensor rows = pattern.reshape({2, -1}).slice(1, 0, length) +
                        (normal({2, length}, device) * (any_bool() ? 0 : 0.01));
    expect_every_search_right(rows.to(any_of(kFilteredFloats)), any_between(1, 2048));
  });
}

DEVICE_TEST("top-k kernels: the top k all adjacent [slow]") {
  for_each_seed(24, [&] {
    const int64_t length = any_between(30000, 140000);
    const int64_t k = any_between(1, 2048);
    const int64_t first = any_of(std::array{int64_t{0}, length - k, any_between(0, length - k)});
    const Tensor row = normal({length}, device);
    row.slice(0, first, first + k).copy_(20 + normal({k}, device));
    const Tensor scores = as_scores(row.to(any_of(kFilteredFloats)));
    with_each_topk_kernel(device, [&] {
      expect_exact(topk_selector(scores, {}, {}, k).reshape({k}), arange(first, first + k, 1));
    });
  });
}

GPU_TEST("top-k kernels: rows whose sampled scores are the best or the worst [slow]") {
  const Tensor is_sampled = sampled_positions(device);
  for (const Tensor& rest :
       {normal({kSampledLength}, device), positions(kSampledLength, device) / kSampledLength}) {
    for (const int64_t k : {100, 1024}) {
      expect_every_search_right(rest + (20 * is_sampled), k);
      expect_every_search_right(rest - (20 * is_sampled), k);
    }
  }
}

GPU_TEST("top-k kernels: the sample is biased in one group alone [slow]") {
  for (const int64_t groups : {2, 3, 4, 6}) {
    for (int64_t biased = 0; biased < groups; ++biased) {
      const Tensor scores = normal({1, 1, kSampledLength, groups}, device);
      scores.select(3, biased).copy_(scores.select(3, biased) + (20 * sampled_positions(device)));
      expect_selection_like_reference(scores, {}, {}, 1024);
    }
  }
}

GPU_TEST("top-k kernels: just too few scores pass the threshold, or just enough [slow]") {
  // The sample is all ones, so the ones pass, and nothing else. The row's last score comes next.
  const Tensor row = sampled_positions(device);
  row.select(0, -1).fill_(0.5);
  const auto ones = sum(row >= 1).item<int64_t>();
  for (const int64_t k : {ones - 1, ones, ones + 1, ones + 2}) expect_every_search_right(row, k);
}

DEVICE_TEST("top-k kernels: rows of equal or similar neighbours [slow]") {
  for_each_seed(16, [&] {
    const int64_t step = any_between(2, 300);
    const int64_t steps = any_between(20000, 140000) / step;
    const Tensor rows = normal({4, steps, 1}, device) +
                        (normal({4, steps, step}, device) * any_of(std::array{0.0, 0.1, 0.5}));
    expect_every_search_right(rows.reshape({4, -1}).to(any_of(kFilteredFloats)), any_between(1, 2048));
  });
}

// Only the window exists, so in debug memory mode compute-sanitizer sees any read outside it.
DEVICE_TEST("top-k kernels: only the window is read") {
  constexpr int64_t kBegin = 67;
  constexpr int64_t kSelected = 40;
  for (const Shape& shape : {Shape{101, 1}, Shape{3001, 1}, Shape{9001, 1}, Shape{9001, 3}, Shape{9001, 4}}) {
    const Tensor window = normal({1, 1, shape[0], shape[1]}, device, any_of(kFilteredFloats));
    const Tensor expected = reference::topk_selector(window, {}, {}, kSelected) + kBegin;
    const Tensor bounds = integers({kBegin, kBegin + shape[0]}, device);
    with_each_topk_kernel(device, [&] {
      const Tensor found = zeros(expected.shape(), {.dtype = i32, .device = device});
      const auto* first = static_cast<const std::byte*>(window.raw_data());
      detail::launch(device,
                     detail::TopKParams{.dtype = window.dtype(),
                                        .scores = first - (kBegin * shape[1] * element_size(window.dtype())),
                                        .outer = 1,
                                        .length = shape[0] + (2 * kBegin),
                                        .inner = shape[1],
                                        .outer_stride = 0,
                                        .starts = {bounds.raw_data(), true},
                                        .ends = {bounds.select(0, 1).raw_data(), true},
                                        .k = kSelected,
                                        .largest = true,
                                        .sorted = false,
                                        .out_dtype = i32,
                                        .out = found.raw_data(),
                                        .k_is_last_axis = true});
      expect_same_bits(found, expected);
    });
  }
}

GPU_TEST("top-k kernels: a CUDA graph can capture and replay each [slow]") {
  for (const int64_t length : {100, 40000}) {
    const Tensor scores = normal({1, 3, length, 1}, device);
    const Tensor ends = full({1, 3}, 50, {.dtype = i32, .device = device});
    with_each_topk_kernel(device, [&] {
      const Function graph =
          capture(device, [&](const Tensors&) { return topk_selector(scores, {}, ends, 30); });
      for (int round = 0; round < 2; ++round) {
        scores.detach().copy_(normal(scores.shape(), device));
        ends.detach().copy_(randint(0, length, {1, 3}, {.dtype = i32, .device = device}));
        expect_same_bits(graph({}), reference::topk_selector(scores, {}, ends, 30));
      }
    });
  }
}

DEVICE_TEST("top-k kernels: scores outside the window are ignored") {
  for (const int64_t length : {100, 3000, 20000}) {
    const Tensor inside = normal({1, 1, length, 1}, device);
    const Tensor expected = reference::topk_selector(inside, {}, {}, 40);
    for (const int64_t margin : {1, 4, 35}) {
      const Tensor best = full({1, 1, margin, 1}, kNan, {.device = device});
      const Tensor scores = cat({best, inside, best}, 2);
      const Tensor starts = integers({margin}, device).unsqueeze(0);
      with_each_topk_kernel(device, [&] {
        expect_same_bits(topk_selector(scores, starts, starts + length, 40), expected + margin);
      });
    }
  }
}

GPU_TEST("top-k kernels: scratch memory stays within 64 MB [slow]") {
  struct Case {
    int64_t queries, length, groups, k;
  };
  for (const auto [queries, length, groups, k] :
       {Case{64, 131072, 1, 2048}, Case{16, 1 << 20, 4, 3000}, Case{2, 1 << 23, 1, 13000},
        Case{100, 1 << 18, 1, 1 << 17}, Case{300, 1 << 18, 1, 40000}, Case{20000, 8192, 1, 512}}) {
    const Tensor scores = normal({1, queries, length, groups}, device, bf16);
    reset_peak_memory(device);
    const Tensor found = topk_selector(scores, {}, {}, k);
    const MemoryStats stats = memory_stats(device);
    CHECK(stats.peak_bytes - stats.live_bytes <= 64'000'000);
    expect_same_bits(found, with_plain_kernels([&] { return topk_selector(scores, {}, {}, k); }));
  }
}

GPU_TEST("top-k kernels: one very long row, in many parts [slow]") {
  const Tensor row = normal({(int64_t{1} << 23) + 5}, device);
  for (const int64_t k : {3, 2000, 50000}) {
    expect_topk_like_reference(row, k, {});
    expect_topk_like_reference(row.to(i32).to(bf16), k, {.largest = false});
  }
}

}  // namespace
}  // namespace backreel::testing
