#include "tests/ops/nearest/nearest_filter_testing.h"

// Cases aimed at the GPU kernels' internals. Those that are hard for any filter run on the CPU too.
namespace backreel::testing {
namespace {

using detail::kernel_override;
using detail::Override;

// One slice, one stage a tile, several stages a tile, and queries too long to be resident.
constexpr std::array kPipelineFeatures{12, 13, 64, 200, 340, 700};

GPU_TEST("nearest kernels: every pipeline shape, with and without splits") {
  for (const int64_t features : kPipelineFeatures) {
    const Tensor x = normal({270, features}, device);
    const Tensor y = normal({1300, features}, device);
    const Nearest expected = expected_nearest(x, y);
    const Knn several = expected_knn(x, y, 7);
    for (const int multiprocessors : {1, 6, 100}) {
      INFO(features, " features, planned for ", multiprocessors, " SMs");
      const Override forced(kernel_override.multiprocessors, multiprocessors);
      with_each_kernel(device, [&] {
        expect_both_forms_give(expected, x, y);
        expect_same_neighbours(knn(x, y, 7), several);
      });
    }
  }
}

DEVICE_TEST("nearest kernels: nearer points of other batches are masked") {
  // Every query is itself a point of the batches before and after its own.
  for (const int64_t size : {15, 16, 100, 128, 300}) {
    const Tensor queries = normal({size, 5}, device);
    const Tensor y = cat({queries, normal({size, 5}, device), queries}, 0);
    expect_nearest_like_reference(cat({queries, queries}, 0), y, ids_of_batches({0, size, size}, device),
                                  even_ids(3 * size, 3, device));
  }
}

DEVICE_TEST("nearest kernels: more candidates than a lane or a query can hold") {
  const Override unsplit(kernel_override.multiprocessors, 1);
  const Tensor x = normal({40, 6}, device);
  for (const int64_t copies : {3, 30, 100, 200}) {
    // Copies a tile apart all fall to one lane.
    const Tensor y = normal({1, 128, 6}, device).expand({copies, 128, 6}).reshape({-1, 6});
    expect_nearest_like_reference(x, y + (1e-6 * normal(y.shape(), device)));
    // A better point after the overflow makes the lost candidates harmless.
    expect_nearest_like_reference(x, cat({y, x.slice(0, 0, 20)}, 0));
  }
}

DEVICE_TEST("nearest kernels: candidates that f32 puts in the wrong order") {
  // A point's permutations are equally far from the origin. One coordinate then moves by less than f32 can
  // see in the sum. At the outer scales squares underflow or overflow.
  for (const double scale : {1e-23, 1e-20, 1.0, 2.9e18, 1e25}) {
    const Tensor orders = topk(normal({200, 6, 40}, device), 40).indices;
    const Tensor rivals = gather(normal({200, 1, 40}, device).expand({200, 6, 40}), 2, orders);
    rivals.select(2, 0).copy_(rivals.select(2, 0) * (1 + (3e-7 * normal({200, 6}, device))));
    for (const int64_t others : {0, 30}) {
      const Tensor y = (scale * cat({rivals, 3 * normal({200, others, 40}, device)}, 1)).reshape({-1, 40});
      expect_nearest_like_reference(zeros({200, 40}, {.device = device}), y, even_ids(200, 200, device),
                                    even_ids(y.size(0), 200, device));
    }
  }
}

DEVICE_TEST("nearest kernels: every point better than the last") {
  const Override unsplit(kernel_override.multiprocessors, 1);
  const Tensor steps = arange(6000, {.dtype = f32, .device = device});
  for (const double stride : {1e-6, 1e-4, 1.0}) {
    expect_nearest_like_reference(-100 - abs(normal({20}, device)), steps * -stride / 60);
  }
}

GPU_TEST("nearest kernels: a list that started again keeps its best, whichever split finishes first") {
  // One lane gets 40 ever better points, and then eight that nearly tie, of which the last wins. The other
  // split's best is just good enough to rule out the first 40.
  std::vector<float> points(84 * 128UL);
  for (int tile = 0; tile < 40; ++tile) points[tile * 128UL] = 9 - (static_cast<float>(41 - tile) / 128);
  for (int i = 0; i < 8; ++i) points[(40 * 128) + (8 * i)] = i < 7 ? 8.998F : 9;
  points[83 * 128UL] = 11.009F;
  const Tensor y = tensor(points, {.device = device});
  // Over several waves of blocks, the two splits of a query finish in either order.
  constexpr int kQueryBlocks = 300;
  const Tensor x = full({kQueryBlocks * int64_t{256}}, 10.004, {.device = device});
  const Override two_splits(kernel_override.multiprocessors, 2 * kQueryBlocks);
  with_each_filter([&] { CHECK(sum(nearest(x, y) != (40 * 128) + 56).item<int64_t>() == 0); });
}

DEVICE_TEST("nearest kernels: a point too long to pack can win") {
  const Tensor usual = normal({300, 4}, device);
  for (const double far : {1e3, 4e3, 8e3, 2e4, 1e9}) {
    const Tensor direction = normal({1, 4}, device);
    const Tensor way = rand({50, 1}, {.device = device});
    expect_nearest_like_reference(way * direction * far, cat({usual, direction * far}, 0));
  }
}

GPU_TEST("nearest kernels: few and many queries too long to pack") {
  const int64_t queries = 17000;
  const Tensor y = normal({600, 3}, device);
  for (const double share : {0.0005, 0.3}) {
    const Tensor is_outlier = rand({queries, 1}, {.device = device}) < share;
    const Tensor x = normal({queries, 3}, device) * where(is_outlier, 1e6, ones({1}, {.device = device}));
    expect_nearest_like_reference(x, y, even_ids(queries, 3, device), even_ids(600, 3, device));
  }
}

GPU_TEST("nearest kernels: a thread to each query, among few points") {
  const Override one_sm(kernel_override.multiprocessors, 1);
  for (const auto& [points, features] :
       {std::pair<int64_t, int64_t>{4, 0}, {3, 1}, {5, 3}, {10, 9}, {16, 64}, {13, 141}}) {
    for (const DType dtype : {f32, bf16, f16, f64}) {
      INFO(points, " points of ", features, " features in ", dtype);
      const Tensor x = normal({700, features}, device).to(dtype);
      const Tensor y = normal({points, features}, device).to(dtype);
      x.select(0, 3).fill_(kNan);
      x.select(0, 4).fill_(kInf);
      y.select(0, points - 1).copy_(y.select(0, points / 2).clone());
      y.select(0, 0).fill_(kNan);
      detail::NearestParams search{};
      search.batch_x.rows = x.size(0);
      search.batch_y.rows = points;
      REQUIRE(detail::gpu::nearest::takes_thread_per_query(search, 1));
      expect_both_forms_give(expected_nearest(x, y), x, y);
    }
  }
}

GPU_TEST("nearest kernels: bad ids in a large search are named, and the next call works") {
  const Tensor x = normal({3000, 20}, device);
  const Tensor ids = even_ids(3000, 10, device);
  const auto with = [&](int64_t row, int64_t id) {
    const Tensor changed = ids.clone();
    changed.select(0, row).fill_(static_cast<double>(id));
    return changed;
  };
  const Tensor shuffled = randint(0, 10, {3000}, {.device = device});
  const Tensor expected = reference::nearest(x, x, ids, ids);
  for (const bool direct : {false, true}) {
    const auto search = [&](const Tensor& batch_x, const Tensor& batch_y) {
      return nearest(x, x, batch_x, batch_y, {.direct = direct});
    };
    with_each_kernel(device, [&] {
      EXPECT_FAULT(search(with(2000, 1), ids), "batch_x must be sorted, but batch_x[2000] is 1 after 6");
      EXPECT_FAULT(search(ids, with(2999, 0)), "batch_y must be sorted, but batch_y[2999] is 0 after 9");
      EXPECT_FAULT(search(with(0, -4), ids), "batch_x must not be negative, but batch_x[0] is -4");
      EXPECT_FAULT(search(with(2999, 11), ids), "needs a row in y, but id 11 (row 2999 of x) has none");
      EXPECT_FAULT(search(ids, shuffled), "batch_y must be sorted");
      EXPECT_FAULT(search(shuffled, ids), "batch_x must be sorted");
      EXPECT_FAULT(search(ids, 9 - ids), "batch_y must be sorted");
      // Copies send every query through the fallback.
      for (const Tensor& points : {x, ones_like(x)}) {
        EXPECT_FAULT(knn(x, points, 5, {.batch_x = ids, .batch_y = shuffled, .direct = direct}).indices,
                     "batch_y must be sorted");
        EXPECT_FAULT(knn(x, points, 5, {.batch_x = shuffled, .batch_y = ids, .direct = direct}).indices,
                     "batch_x must be sorted");
      }
      expect_same_bits(search(ids, ids), expected);
    });
  }
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
// A filter that lost every candidate would still give right answers, through the fallback.
GPU_TEST("nearest kernels: the filter leaves no ordinary query to the fallback") {
  const auto expect_no_fallback = [](const detail::gpu::nearest::FilterParams& filter) {
    CHECK(fallback_counts(filter).hard + fallback_counts(filter).tied == 0);
  };
  const Tensor batch_x = ids_of_batches({100, 0, 7, 163}, device);
  const Tensor batch_y = ids_of_batches({500, 95, 5, 700}, device);
  for (const int64_t features : kPipelineFeatures) {
    const Tensor x = normal({270, features}, device);
    const Tensor y = normal({1300, features}, device);
    for (const int multiprocessors : {1, 100}) {
      INFO(features, " features, planned for ", multiprocessors, " SMs");
      const Override forced(kernel_override.multiprocessors, multiprocessors);
      with_each_filter([&] {
        for (const Metric metric : kMetrics) {
          for (const int64_t k : {1, 9}) {
            INFO(metric_name(metric), ", k ", k);
            inspect_search(expect_no_fallback, x, y, k, {.metric = metric});
            inspect_search(expect_no_fallback, x + 1000, y + 1000, k, {batch_x, batch_y, metric});
          }
        }
      });
    }
  }
}

GPU_TEST(
    "nearest kernels: queries 300 times as far out as the points get a threshold, however long the rows") {
  const auto expect_thresholds = [](const detail::gpu::nearest::FilterParams& filter) {
    const auto states = download(filter.queries, filter.query_count);
    CHECK(std::ranges::all_of(states, [&](const auto& state) { return filter.is_bounded(state); }));
  };
  for (const int64_t features : {8, 32, 768, 5000}) {
    INFO(features, " features");
    const Tensor x = normal({32, features}, device);
    const double length = 300 * std::sqrt(features);
    with_each_filter([&] {
      inspect_search(expect_thresholds, length * x / sqrt(sum(x * x, 1, true)),
                     normal({256, features}, device), 1);
    });
  }
}
#endif

GPU_TEST("nearest kernels: a CUDA graph can capture and replay each [slow]") {
  const Tensor x = normal({700, 30}, device);
  const Tensor y = normal({900, 30}, device);
  const Tensor batch_x = even_ids(700, 1, device);
  const Tensor batch_y = even_ids(900, 1, device);
  with_each_kernel(device, [&] {
    const Function graph = capture(device, [&](const Tensors&) { return nearest(x, y, batch_x, batch_y); });
    for (const int64_t groups : {3, 200, 1}) {
      x.detach().copy_(normal(x.shape(), device));
      batch_x.detach().copy_(even_ids(700, groups, device));
      batch_y.detach().copy_(even_ids(900, groups, device));
      expect_same_bits(graph({}), reference::nearest(x, y, batch_x, batch_y));
    }
  });
}

GPU_TEST("nearest kernels: scratch memory grows with the rows, not with the pairs [slow]") {
  constexpr int64_t kFeatures = 28;
  for (const int64_t rows : {100'000, 800'000}) {
    const Tensor x = normal({rows, kFeatures}, device);
    reset_peak_memory(device);
    const Tensor found = nearest(x, x);
    const MemoryStats stats = memory_stats(device);
    CHECK(stats.peak_bytes - stats.live_bytes <= 90'000'000 + (rows * (260 + (4 * kFeatures))));
    expect_same_bits(found, arange(rows));
  }
}

}  // namespace
}  // namespace backreel::testing
