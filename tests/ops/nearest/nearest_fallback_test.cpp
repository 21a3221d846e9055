#include <bit>

#include "tests/ops/nearest/nearest_filter_testing.h"

// The GPU's fallback: cases that reach each of its paths, and what it does to keep them fast.
namespace backreel::testing {
namespace {

using detail::kernel_override;
using detail::Override;

// Rows around the centres in turn, or centre by centre.
Tensor around(const Tensor& centres, int64_t each, double spread, bool is_sorted = false) {
  const Tensor rows =
      centres.unsqueeze(0) + (spread * normal({each, centres.size(0), centres.size(1)}, centres.device()));
  return (is_sorted ? rows.transpose(0, 1) : rows).reshape({-1, centres.size(1)});
}

// One SM makes a share take several tiles, and many make them split the points. Unless it is forced, the
// fallback takes only the queries whose slots overflow.
void expect_right_on_any_gpu(const Tensor& x, const Tensor& y, int64_t k, const KnnOptions& options = {}) {
  INFO(x.shape(), " in ", y.shape(), ", k ", k, ", ", metric_name(options.metric));
  const Knn expected = expected_knn(x, y, k, options);
  const Override tuned(kernel_override.choice, detail::KernelChoice::tuned);
  for (const auto& [multiprocessors, is_forced] : {std::pair{1, true}, {12, true}, {12, false}}) {
    const Override at_once(kernel_override.force_fallback, is_forced);
    const Override forced(kernel_override.multiprocessors, multiprocessors);
    expect_same_neighbours(knn(x, y, k, options), expected);
    if (k > 1 || options.metric != Metric::euclidean) continue;
    expect_same_bits(nearest(x, y, options.batch_x, options.batch_y), expected.indices.squeeze(1));
  }
}

GPU_TEST("nearest fallback: tight clusters, mixed or sorted") {
  for (const int64_t features : {5, 70, 420}) {
    const Tensor centres = normal({4, features}, device);
    for (const bool is_sorted : {false, true}) {
      const Tensor x = cat({around(centres, 20, 1e-4), normal({9, features}, device)}, 0);
      const Tensor y = around(centres, 900, 1e-4, is_sorted);
      for (const Metric metric : kMetrics) {
        expect_right_on_any_gpu(x, y, is_sorted ? 6 : 1, {.metric = metric});
      }
      expect_right_on_any_gpu(x, y, is_sorted ? 1 : 40);
    }
  }
}

GPU_TEST(
    "nearest fallback: more members than it takes at once, in batches, and without the query's own row") {
  const Tensor y = around(normal({3, 6}, device), 2500, 1e-5);
  expect_right_on_any_gpu(y.slice(0, 0, 70), y, 3, {.exclude_self = true});
  expect_right_on_any_gpu(y.slice(0, 0, 70).to(bf16), y.to(bf16), 3, {.exclude_self = true});
  const Tensor batch_x = ids_of_batches({20, 3, 0, 2, 45}, device);
  const Tensor batch_y = ids_of_batches({1001, 7, 3000, 900, 2592}, device);
  for (const int64_t k : {1, 5}) expect_right_on_any_gpu(y.slice(0, 0, 70), y, k, {batch_x, batch_y});
}

GPU_TEST("nearest fallback: copies of a point, wherever they lie") {
  const Tensor x = 0.01 * normal({40, 20}, device);
  const Tensor others = normal({1500, 20}, device);
  const Tensor copies = zeros({900, 20}, {.device = device});
  const Tensor mixed = where(rand({1500, 1}, {.device = device}) < 0.3, 0, others);
  for (const Tensor& y : {mixed, cat({copies, others}, 0), cat({copies.slice(0, 0, 1), others, copies}, 0)}) {
    for (const int64_t k : {1, 4, 290}) expect_right_on_any_gpu(x, y, k);
    expect_right_on_any_gpu(y.slice(0, 0, 40), y, 4, {.exclude_self = true});
    expect_right_on_any_gpu(x, y, 4, {even_ids(40, 3, device), even_ids(y.size(0), 3, device)});
  }
}

GPU_TEST("nearest fallback: distinct points that all tie") {
  // Rows of 1 and -1 are equally far from the origin.
  const Tensor y = where(normal({1500, 24}, device) < 0, -1, ones({1}, {.device = device}));
  for (const int64_t k : {1, 20}) {
    expect_right_on_any_gpu(cat({zeros({35, 24}, {.device = device}), y.slice(0, 0, 5)}, 0), y, k);
  }
}

GPU_TEST("nearest fallback: queries that tie with every point skip the points that are NaN") {
  const Tensor x = floats({0, kInf, kNan, -kInf, 1}, {5, 1}, device) * ones({1, 3}, {.device = device});
  const Tensor y = cat({full({70, 3}, kNan, {.device = device}), x, normal({300, 3}, device)}, 0);
  for (const Metric metric : kMetrics) {
    for (const int64_t k : {1, 3, 40}) {
      expect_right_on_any_gpu(x, y, k, {.metric = metric, .exclude_self = k == 3});
    }
  }
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
using detail::gpu::nearest::Fallback;
using detail::gpu::nearest::FilterParams;

int64_t bits_set(const uint32_t* words, int64_t count) {
  int64_t bits = 0;
  for (const uint32_t word : download(words, count)) bits += std::popcount(word);
  return bits;
}

// A fallback that compared every query with every point would still give right answers.
GPU_TEST("nearest fallback: a cluster has one leader, and its queries meet no other cluster's points") {
  constexpr int64_t kClusters = 8;
  const Tensor centres = normal({kClusters, 64}, device);
  const Tensor y = around(centres, 400, 1e-4);
  const auto inspect = [&](const FilterParams& filter) {
    CHECK(fallback_counts(filter).hard == filter.query_count);
    CHECK(fallback_counts(filter).leaders == kClusters);
    CHECK(bits_set(filter.fallback.members, kClusters * Fallback::words_for(y.size(0))) == y.size(0));
  };
  const Override at_once(kernel_override.force_fallback, true);
  const Override unsplit(kernel_override.multiprocessors, 1);
  with_each_filter([&] {
    for (const int64_t k : {1, 8}) {
      for (const Metric metric : {Metric::euclidean, Metric::cosine}) {
        inspect_search(inspect, around(centres, 32, 1e-4), y, k, {.metric = metric});
      }
    }
  });
}

GPU_TEST("nearest fallback: few of many copies stay") {
  const Tensor y = ones({5000, 10}, {.device = device});
  with_each_filter([&] {
    for (const int64_t k : {1, 8}) {
      const auto inspect = [&](const FilterParams& filter) {
        CHECK(bits_set(filter.fallback.alive, Fallback::words_for(y.size(0))) == k);
      };
      inspect_search(inspect, normal({50, 10}, device), y, k);
    }
  });
}

GPU_TEST("nearest fallback: rows in order, and one long row among inner products, need none") {
  const Override at_once(kernel_override.force_fallback, true);
  const auto expect_none = [](const FilterParams& filter) { CHECK(fallback_counts(filter).hard == 0); };
  const Tensor line = linspace(-1, 1, 3000, {.device = device}).unsqueeze(1) * normal({1, 8}, device);
  const Tensor y = normal({3000, 40}, device);
  y.select(0, 7).fill_(1e4);
  with_each_filter([&] {
    inspect_search(expect_none, line.slice(0, 1000, 2000), line, 10);
    inspect_search(expect_none, normal({100, 40}, device), y, 10, {.metric = Metric::inner_product});
  });
}
#endif

}  // namespace
}  // namespace backreel::testing
