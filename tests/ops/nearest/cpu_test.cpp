#include "ops/nearest/cpu/packed.h"
#include "ops/nearest/cpu/shortlist.h"
#include "tests/ops/nearest/knn_testing.h"
#include "tests/support/cpu_testing.h"

// White-box cases for the CPU's filter.
namespace backreel::testing {
namespace {

using detail::MetricId;
using detail::cpu::Candidate;
using detail::cpu::IntegerBound;
using detail::cpu::QueryTerms;

void expect_each_metric_like_reference(const Tensor& x, const Tensor& y, int64_t k,
                                       bool exclude_self = false) {
  for (const Metric metric : kMetrics) {
    expect_knn_like_reference(x, y, k, {.metric = metric, .exclude_self = exclude_self});
  }
}

Tensor drawn_rows(const Tensor& source, int64_t count) {
  return gather(source, 0, randint(0, source.size(0), {count, 1}).expand({count, source.size(1)}));
}

// Each row lies just under half a step from whole numbers in every feature. Packing moves the query away from
// one point, and towards another that ties with it, by all that it can.
CPU_TEST("nearest on the CPU: the thresholds hold against the worst rounding, and are tight") {
  for (const MetricId metric : {MetricId::euclidean, MetricId::cosine}) {
    for (const int64_t features : {1, 3, 200, 8192}) {
      for (const int64_t gap : {2, 3, 150}) {
        constexpr double kScale = 4096;
        const IntegerBound bound(metric, features, kScale, 0);
        const int64_t query = -70;
        const auto score_at = [&](int64_t point) {
          return static_cast<int32_t>((features * point * point / 2) - (features * query * point));
        };
        const double square = features * std::pow((gap - 0.99999) / kScale, 2);
        const QueryTerms terms{.square = static_cast<int32_t>(features * query * query)};
        const int32_t score = score_at(query + gap);
        const int32_t threshold = bound.threshold(metric == MetricId::cosine ? square / 2 : square, terms);
        CHECK(score <= threshold);
        CHECK(threshold - score <= 2 + (features * gap / 400));
        // Rounding could as well have shortened this distance, less a trifle, by a step in each feature.
        const int32_t after = bound.threshold_after(score_at(query + gap - 2), terms);
        CHECK(score <= after);
        CHECK(after - score <= 8 + (gap * (std::sqrt(features) + (0.01 * features))));
      }
    }
  }
}

CPU_TEST("knn on the CPU: the thresholds by inner product hold against the worst rounding, and are tight") {
  for (const int64_t features : {1, 3, 200, 8192}) {
    const IntegerBound bound(MetricId::inner_product, features, 1, 0);
    const auto step = static_cast<int64_t>(IntegerBound::kRadius / std::sqrt(features)) - 1;
    const auto score = static_cast<int32_t>(-features * step * step);
    const double distance = -features * std::pow(step + 0.49999, 2);
    const int32_t threshold = bound.threshold(distance, {.factor = 1});
    CHECK(score <= threshold);
    CHECK(threshold - score <= (score - distance) / 100);
    CHECK(bound.threshold_after(score, {}) - score >= 2 * (score - distance));
  }
}

CPU_TEST("knn on the CPU: a row at the ball's surface bounds no distance") {
  const IntegerBound bound(MetricId::euclidean, 1, 1, 0);
  const auto after = [&](int32_t query, int32_t point) {
    return bound.threshold_after((point * point / 2) - (query * point), {.square = query * query});
  };
  CHECK(after(31'000, 31'900) < IntegerBound::kLast);
  CHECK(after(31'000, 32'000) == IntegerBound::kLast);
  CHECK(after(32'000, 31'900) == IntegerBound::kLast);
}

CPU_TEST("knn on the CPU: scores alone cut a shortlist to about the points needed") {
  const IntegerBound bound(MetricId::inner_product, 1, 1, 0);
  constexpr int32_t kGap = 100'000;  // More than the bound's error.
  constexpr int32_t kPoints = 5000;
  for (const int64_t needed : {1, 2, 10, 700}) {
    std::vector<Candidate> room(detail::cpu::Shortlist::usual_capacity(needed));
    detail::cpu::Shortlist list;
    list.reset(bound, {}, needed, room);
    for (int32_t i = 0; i < kPoints; ++i) {
      const int32_t rank = (i + 1) * 1237 % kPoints;
      Candidate next{.score = rank < 3 ? IntegerBound::kUnbounded : rank * kGap, .point = rank};
      if (needed == 1) list.limit_by_score(next.score);
      if (next.score <= list.threshold()) REQUIRE(list.add({&next, 1}));
    }
    const std::span<Candidate> kept = list.take();
    CHECK(std::ranges::count_if(kept, [&](Candidate c) { return c.point < needed + 3; }) == needed + 3);
    // The bisection may stop just short of the next score.
    CHECK(std::ssize(kept) <= needed + 3 + (needed / 16) + 1);
  }
}

CPU_TEST("knn on the CPU: packing counts the copies of a point, so that they cannot flood the filter") {
  constexpr int64_t kPoints = 300;
  const Tensor positions = arange(kPoints).unsqueeze(1);
  const Tensor y = where((positions >= 100) & (positions < 200), 0.0, normal({kPoints, 5}, device));
  with_each_vector_level([&] {
    for (const MetricId metric : {MetricId::euclidean, MetricId::inner_product, MetricId::cosine}) {
      Tensor words;
      const auto allocate = [&](int64_t bytes) {
        return (words = zeros({bytes / 4}, {.dtype = i32})).raw_data();
      };
      detail::PrepareParams{f32, y.raw_data(), kPoints, 5, metric, allocate}.run(detail::Cpu{});
      const int32_t* copies = words.data<int32_t>() + (detail::cpu::PreparedLayout(kPoints, 5).copies / 4);
      for (int64_t i = 0; i < kPoints; ++i) CHECK(copies[i] == (i >= 100 && i < 200 ? i - 100 : 0));
    }
  });
}

CPU_TEST("nearest on the CPU: features around each width of vector and of block") {
  with_each_vector_level([&] {
    for (const int64_t features : {1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 256, 257}) {
      const DType dtype = any_of(kFloats);
      expect_nearest_like_reference(normal({any_between(1, 60), features}, device, dtype),
                                    normal({any_between(1, 600), features}, device, dtype));
    }
  });
}

CPU_TEST("nearest on the CPU: near ties that differ by less than packing moves them") {
  with_each_vector_level([&] {
    for (const int64_t features : {2, 40}) {
      const Tensor x = normal({100, 1, features}, device, f64);
      const Tensor offsets = normal({100, 5, features}, device, f64);
      const Tensor units = offsets / sqrt(sum(square(offsets), 2)).unsqueeze(2);
      const Tensor y = x + (units * (0.003 + (1e-5 * normal({100, 5, 1}, device, f64))));
      expect_nearest_like_reference(x.select(1, 0), y.reshape({-1, features}));
    }
  });
}

CPU_TEST("nearest on the CPU: near ties that only the order of the sum tells apart") {
  // A point's permutations are equally far from the origin, but for rounding.
  const Tensor orders = topk(normal({100, 3, 40}, device), 40).indices;
  const Tensor near_ties = gather(normal({100, 1, 40}, device, f64).expand({100, 3, 40}), 2, orders);
  const Tensor y = cat({near_ties, 3 * normal({100, 5, 40}, device, f64)}, 1).reshape({-1, 40});
  with_each_vector_level([&] {
    expect_nearest_like_reference(zeros({100, 40}, {.dtype = f64}), y, even_ids(100, 100, device),
                                  even_ids(800, 100, device));
  });
}

CPU_TEST("nearest on the CPU: rows that are projected into the ball or excluded can win") {
  const Tensor usual = normal({300, 4}, device, f64);
  with_each_vector_level([&] {
    for (const double far : {5.0, 20.0, 1e3, 1e26, 1e27, 1e150, 1e200}) {
      const Tensor outliers = far * normal({6, 4}, device, f64);
      const Tensor on_the_way = outliers * rand({6, 1}, {.dtype = f64});
      expect_nearest_like_reference(cat({normal({200, 4}, device, f64), on_the_way, 1.01 * outliers}, 0),
                                    cat({usual, outliers}, 0));
    }
  });
}

CPU_TEST("nearest on the CPU: distances that underflow are ties") {
  const Tensor usual = normal({200, 3}, device, f64);
  const Tensor tiny = 1e-170 * normal({20, 3}, device, f64);
  expect_nearest_like_reference(cat({usual, tiny}, 0), cat({0.5 * usual, tiny}, 0));
}

CPU_TEST("nearest on the CPU: few queries, whose points are shared between threads") {
  const Tensor y = normal({1, 3000, 6}, device).expand({3, 3000, 6}).reshape({-1, 6});
  with_each_thread_count([&] {
    expect_nearest_like_reference(normal({20, 6}, device), y);
    expect_nearest_like_reference(normal({20, 6}, device), y, even_ids(20, 3, device),
                                  ids_of_batches({1, 8996, 3}, device));
  });
}

CPU_TEST("nearest on the CPU: several chunks, and the most features that are filtered [slow]") {
  with_each_vector_level([&] {
    expect_nearest_like_reference(normal({30, 100}, device, bf16), normal({45'000, 100}, device, bf16));
    for (const int64_t features : {8192, 8193}) {
      expect_nearest_like_reference(normal({50, features}, device), normal({300, features}, device));
    }
  });
}

CPU_TEST("knn on the CPU: features and k around each width of vector and of block") {
  with_each_vector_level([&] {
    for (const int64_t features : {1, 3, 4, 9, 16, 17, 257}) {
      const DType dtype = any_of(kFloats);
      expect_each_metric_like_reference(normal({any_between(1, 15), features}, device, dtype),
                                        normal({any_between(64, 700), features}, device, dtype),
                                        any_of(std::array{1, 2, 8, 9, 17, 63, 300}), any_between(0, 2) == 0);
    }
  });
}

CPU_TEST("knn on the CPU: near ties for the k-th place that differ by less than packing moves them") {
  with_each_vector_level([&] {
    for (const int64_t features : {2, 3}) {
      const Tensor x = normal({40, 1, features}, device, f64);
      const Tensor offsets = normal({40, 14, features}, device, f64);
      const Tensor units = offsets / sqrt(sum(square(offsets), 2)).unsqueeze(2);
      const Tensor y = x + (units * (0.003 + (1e-5 * normal({40, 14, 1}, device, f64))));
      expect_each_metric_like_reference(x.select(1, 0), y.reshape({-1, features}), 3);
    }
  });
}

// The packed rows tell the points far apart, but the formula's own rounding decides their order.
CPU_TEST("knn on the CPU: a large offset, down to points one ulp apart") {
  const Tensor direction = normal({1, 12}, device, f64);
  for (const double spread : {1e-6, 3e-8, 1e-14, 2e-16}) {
    const Tensor y = direction * (1e6 + (1e6 * spread * normal({300, 12}, device, f64)));
    expect_each_metric_like_reference(y.slice(0, 0, 8), y, 4);
    expect_each_metric_like_reference(normal({8, 12}, device, f64), y, 4);
  }
}

CPU_TEST("knn on the CPU: squares that overflow or underflow, in all rows or in a few") {
  const Tensor usual = normal({150, 4}, device, f64);
  for (const double size : {1e-320, 1e-170, 1e-160, 1e-99, 1e-8, 5.0, 1e4, 1e27, 1e99, 1e154, 1e300}) {
    CAPTURE(size);
    const Tensor odd = size * normal({5, 4}, device, f64);
    const Tensor x = cat({usual.slice(0, 0, 4), 0.7 * odd}, 0);
    expect_each_metric_like_reference(x, cat({usual, odd}, 0), 3);
    expect_each_metric_like_reference(x, cat({odd, size * usual, usual.slice(0, 0, 2)}, 0), 3);
  }
}

CPU_TEST("knn on the CPU: zero, NaN and infinite rows, from a few to nearly all") {
  const Tensor x = cat({normal({5, 3}, device), zeros({1, 3}), full({1, 3}, kNan), full({1, 3}, kInf)}, 0);
  for (const double value : {0.0, kNan, kInf, -kInf}) {
    for (const double share : {0.02, 0.5, 0.98}) {
      const Tensor is_odd = (rand({200, 1}) < share) & (rand({200, 3}) < (value == 0 ? 1 : 0.7));
      expect_each_metric_like_reference(x, where(is_odd, value, normal({200, 3}, device)),
                                        any_of(std::array{1, 6}), any_between(0, 1) == 0);
    }
  }
}

CPU_TEST("knn on the CPU: points outside the bound do not count towards a threshold") {
  const Tensor y = cat({zeros({7, 3}), normal({300, 3}, device)}, 0);
  with_each_vector_level(
      [&] { expect_knn_like_reference(normal({30, 3}, device), y, 8, {.metric = Metric::cosine}); });
}

CPU_TEST("knn on the CPU: near ties that fill a shortlist, one by one or in bursts, and exceed its budget") {
  for (const int64_t clusters : {1, 8}) {
    const Tensor y =
        drawn_rows(normal({clusters, 2}, device, f64), 9000) + (1e-7 * normal({9000, 2}, device, f64));
    // The others set the scale, so that packing cannot tell the points of a cluster apart.
    const Tensor all = where(rand({9000, 1}) < 0.3, normal({9000, 2}, device, f64), y);
    const CpuSettings settings;
    set_num_threads(1);
    expect_each_metric_like_reference(y.slice(0, 0, 7), all, 5);
    expect_knn_like_reference(
        y.slice(0, 0, 7), gather(all, 0, sort(all.select(1, 0)).indices.unsqueeze(1).expand({9000, 2})), 5);
  }
}

CPU_TEST("knn on the CPU: copies of points, which threads share") {
  const Tensor y = drawn_rows(normal({40, 3}, device), 7200);
  with_each_thread_count([&] {
    expect_each_metric_like_reference(y.slice(0, 0, 7), y, 5);
    expect_knn_like_reference(y.slice(0, 0, 7), y, 200, {.exclude_self = true});
    expect_knn_like_reference(
        y.slice(0, 0, 7), y, 4,
        {.batch_x = even_ids(7, 4, device), .batch_y = ids_of_batches({2, 0, 7100, 98}, device)});
  });
}

CPU_TEST("knn on the CPU: an index outlives a change of vector level") {
  const Tensor x = normal({3, 20}, device);
  const Tensor y = normal({200, 20}, device);
  const Knn expected = expected_knn(x, y, 4);
  with_each_vector_level([&] {
    const KnnIndex index(y);
    with_each_vector_level([&] { expect_same_neighbours(index.search(x, 4), expected); });
  });
}

CPU_TEST(
    "knn on the CPU: several chunks, a k in the thousands, and the most features that are filtered [slow]") {
  const Tensor y = drawn_rows(normal({9000, 100}, device, bf16), 45'000);
  const Tensor x = normal({7, 100}, device, bf16);
  with_each_thread_count(
      [&] { expect_knn_like_reference(x, y, any_of(std::array{10, 1500}), {.metric = any_of(kMetrics)}); });
  with_each_vector_level(
      [&] { expect_each_metric_like_reference(normal({7, 8192}, device), normal({100, 8192}, device), 3); });
}

}  // namespace
}  // namespace backreel::testing
