#include <bit>
#include <numeric>

#include "tests/ops/topk/topk_expectations.h"

namespace backreel::testing {
namespace {

void expect_selected(const Tensor& row, const std::vector<double>& positions) {
  with_each_topk_kernel(row.device(), [&] {
    expect_values(topk_selector(row.reshape({1, 1, -1, 1}), {}, {}, std::ssize(positions)), positions);
  });
}

std::vector<double> counting(double first, size_t count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

DEVICE_TEST("topk_selector: the small grid, whole, in windows and in groups [slow]") {
  struct Case {
    int64_t batch, seq, kv, k;
  };
  for (const auto [batch, seq, kv, k] : {Case{4, 256, 1024, 32}, Case{8, 512, 2048, 64}}) {
    const Tensor scores = normal({batch, seq, kv, 1}, device);
    const Tensor starts = randint(0, kv / 2, {batch, seq}, {.device = device});
    const Tensor ends = randint(0, kv + 1, {batch, seq}, {.device = device});
    expect_selection_like_reference(scores, {}, {}, k);
    expect_selection_like_reference(scores, starts, ends, k);
    expect_selection_like_reference(scores.reshape({batch, seq, kv / 4, 4}), {}, ends, k);
  }
}

GPU_TEST("topk_selector: the large grid [slow]") {
  constexpr int64_t kRows = 32768;
  const Tensor causal_ends = arange(2, (2 * kRows) + 2, 2, {.device = device}).unsqueeze(0);
  for (const int64_t k : {1024, 2048}) {
    const Tensor scores = normal({1, kRows, 64 * k, 1}, device);
    const Tensor rows = sampled_rows(kRows);
    for (const Tensor& ends : {Tensor{}, causal_ends}) {
      const Tensor found = topk_selector(scores, {}, ends, k);
      expect_same_bits(found, with_plain_kernels([&] { return topk_selector(scores, {}, ends, k); }));
      expect_same_bits(index_select(found, 1, rows),
                       reference::topk_selector(index_select(scores, 1, rows), {},
                                                ends.defined() ? index_select(ends, 1, rows) : ends, k));
    }
  }
}

DEVICE_TEST("topk_selector: any shapes, strides, dtypes and scores") {
  for_each_seed(120, [&] {
    const Shape queries = any_shape(2, 2, 0, 3);
    const int64_t kv = any_between(0, any_of(std::array{5, 100, 9000}));
    const Tensor scores =
        any_scores({queries[0], queries[1], kv, any_between(1, 3)}, device, any_of(kFloats));
    const auto any_bounds = [&](int64_t min, int64_t max) {
      return any_bool() ? Tensor{} : any_index_form(randint(min, max, queries), device);
    };
    const Tensor starts = any_bounds(-3, (kv / 2) + 1);
    const Tensor ends = any_bounds(-3, kv + 9);
    expect_selection_like_reference(scores, starts, ends, any_between(0, any_bool() ? 8 : kv + 2));
  });
}

DEVICE_TEST("topk: any shapes, strides, dtypes and scores") {
  for_each_seed(120, [&] {
    Shape shape = any_shape(1, 3, 0, 4);
    const auto axis = static_cast<int>(any_between(0, std::ssize(shape) - 1));
    shape[axis] = any_between(0, any_of(std::array{5, 100, 5000}));
    const Tensor x = any_scores(shape, device, any_of(kFloats));
    const int64_t k = any_between(0, any_bool() ? shape[axis] : std::min<int64_t>(shape[axis], 8));
    expect_topk_like_reference(
        x, k, {.dim = any_bool() ? axis : axis - x.dim(), .largest = any_bool(), .sorted = any_bool()});
  });
}

DEVICE_TEST("top-k: 70000 rows or groups [slow]") {
  expect_selection_like_reference(normal({1, 70000, 12, 1}, device), {}, {}, 3);
  expect_selection_like_reference(normal({1, 1, 12, 70000}, device), {}, {}, 3);
  expect_topk_like_reference(normal({70000, 12}, device), 3, {});
}

DEVICE_TEST("topk_selector: consecutive floats, in any order") {
  const Tensor rising = (1.125 + (arange(32768, {.dtype = f64, .device = device}) * 0x1p-23)).to(f32);
  expect_selected(rising, counting(32768 - 2048, 2048));
  expect_selected(index_select(rising, 0, arange(32767, -1, -1)), counting(0, 2048));

  const Tensor order = topk(rand({32768}), 32768).indices;
  std::vector<double> positions;
  for (int64_t i = 0; i < order.numel(); ++i) {
    if (order.data<int64_t>()[i] >= 32768 - 2048) positions.push_back(static_cast<double>(i));
  }
  REQUIRE(positions.size() == 2048);
  expect_selected(index_select(rising, 0, order), positions);
}

DEVICE_TEST("topk_selector: the lower position wins a tie, on every run") {
  const Tensor scores = zeros({8192}, {.device = device});
  scores.slice(0, 8000, 8010).fill_(1);
  std::vector<double> positions = counting(0, 54);
  for (const double position : counting(8000, 10)) positions.push_back(position);
  for (int run = 0; run < 10; ++run) expect_selected(scores, positions);
}

DEVICE_TEST("topk_selector: short windows are padded") {
  const Tensor scores = floats({9, 1, 5, 3, 7, 8}, {6, 1}, device).expand({1, 3, 6, 1});
  const Tensor starts = integers({1, 2, 4}, device).unsqueeze(0);
  const Tensor ends = integers({4, 4, 2}, device).unsqueeze(0);
  with_each_topk_kernel(device, [&] {
    expect_values(topk_selector(scores, starts, ends, 3), {1, 2, 3, 2, 3, -1, -1, -1, -1});
  });
}

DEVICE_TEST("topk_selector: a slice of the kv axis is not copied") {
  const Tensor scores = normal({2, 3, 9000, 2}, device).slice(2, 5, 6000);
  reset_peak_memory(device);
  const Tensor found = topk_selector(scores, {}, {}, 4);
  const MemoryStats stats = memory_stats(device);
  CHECK(stats.peak_bytes - stats.live_bytes < static_cast<size_t>(scores.numel()));
  expect_selection_like_reference(scores, {}, {}, 4);
  expect_selection_like_reference(scores.slice(1, 0, 2), {}, {}, 4);
  expect_selection_like_reference(scores.slice(0, 0, 1).slice(1, 0, 1).expand({2, 2, 5995, 2}), {}, {}, 4);
}

DEVICE_TEST("topk_selector: bounds beyond i32 are clipped") {
  const Tensor starts = integers({std::numeric_limits<int64_t>::min()}, device).unsqueeze(0);
  const Tensor ends = integers({std::numeric_limits<int64_t>::max()}, device).unsqueeze(0);
  expect_values(topk_selector(floats({1, 3, 2}, {1, 1, 3, 1}, device), starts, ends, 2), {1, 2});
}

DEVICE_TEST("topk_selector: infinities, NaN and signed zeros") {
  for (const DType dtype : kFloats) {
    const Tensor masked = full({1001}, -kInf, {.dtype = dtype, .device = device});
    masked.select(0, 500).fill_(-3);
    expect_selected(masked, {0, 1, 2, 500});
    expect_selected(full({1001}, kNan, {.dtype = dtype, .device = device}), {0, 1, 2, 3});
    expect_selected(floats({kInf, -kNan, kInf, kNan}, {4}, device, dtype), {1, 3});
    expect_selected(floats({-1, -0.0, 0.0, -0.0}, {4}, device, dtype), {1});
  }
}

DEVICE_TEST("topk: sorts its output, and its values carry a gradient") {
  const Tensor x = leaf(floats({3, 9, 1, 9, 5}, {5}, device));
  const TopK best = topk(x, 3);
  expect_values(best.values, {9, 9, 5});
  expect_same_bits(best.indices, integers({1, 3, 4}, device));
  expect_values(topk(x, 3, {.largest = false}).indices, {2, 0, 4});
  expect_values(topk(x, 3, {.largest = false, .sorted = false}).indices, {0, 2, 4});
  best.values.backward(floats({10, 20, 30}, {3}, device));
  expect_values(x.grad(), {0, 10, 0, 20, 30});

  for (const DType dtype : kFloats) {
    const Tensor distinct = topk(normal({3, 4, 6}, device), 6).indices.to(dtype).transpose(1, 2);
    expect_right_gradients([](const Tensors& in) { return topk(in[0], 2, {.dim = 1}).values; }, {distinct});
  }
}

DEVICE_TEST("top-k: bad arguments are refused") {
  const Tensor scores = normal({1, 2, 5, 1}, device);
  const Tensor bounds = zeros({1, 2}, {.dtype = i32});
  EXPECT_ERROR(topk_selector(scores, {}, {}, -1), "topk_selector: k must be 0 or more, but is -1");
  EXPECT_ERROR(topk_selector(scores, {}, {}, int64_t{1} << 62), "topk_selector: the size of shape");
  EXPECT_ERROR(topk_selector(scores, bounds.transpose(0, 1), bounds, 1),
               "topk_selector: starts must be [1,2]");
  EXPECT_ERROR(topk_selector(scores, bounds, bounds.to(f32), 1), "topk_selector: ends must be i32 or i64");
  EXPECT_ERROR(topk_selector(scores.squeeze(), {}, {}, 1),
               "topk_selector: scores must be [batch, seq, kv, groups]");
  EXPECT_ERROR(topk_selector({}, {}, {}, 1), "topk_selector: scores must hold a tensor");
  EXPECT_ERROR(topk(scores, 6, {.dim = 2}), "topk: k must be from 0 to 5 for dim 2 of f32[1,2,5,1]");
  EXPECT_ERROR(topk(scores, -1), "topk: k must be from 0 to 1");
  EXPECT_ERROR(topk(scores, 1, {.dim = 4}), "topk: dim must be from -4 to 3");
}

// The first two are 2^bits floats apart, and the others lie between them.
template <class Float, class Bits>
Tensor scores_spanning(int bits, int64_t count) {
  std::vector<Float> scores;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t steps = i < 2 ? i << bits : any_between(0, int64_t{1} << bits);
    scores.push_back(std::bit_cast<Float>(static_cast<Bits>(std::bit_cast<Bits>(Float{1}) + steps)));
  }
  return tensor(scores);
}

DEVICE_TEST("topk: a long sorted result is in order, however many bits its scores differ in") {
  constexpr int64_t kCount = 600;
  for (int bits = 0; bits < 62; bits += 4) {
    if (bits < 30) {
      expect_topk_like_reference(scores_spanning<float, int32_t>(bits, kCount).to(device), kCount, {});
    }
    expect_topk_like_reference(scores_spanning<double, int64_t>(bits, kCount).to(device), kCount, {});
  }
}

}  // namespace
}  // namespace backreel::testing
