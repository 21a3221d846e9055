#include "tests/ops/nearest/knn_testing.h"

namespace backreel::testing {
namespace {

// Each gradient is divided by `unit` first, since the tolerance has a floor.
void expect_gradients_like_reference(const Tensor& queries, const Tensor& points, int64_t k,
                                     const KnnOptions& options, double unit = 1) {
  INFO(queries.shape(), " in ", points.shape(), " of ", points.dtype(), ", k ", k, ", ",
       metric_name(options.metric));
  const Tensor x = leaf(queries);
  const Tensor y = leaf(points);
  const Tensor distances = knn(x, y, k, options).distances;
  const Tensor ddistances = any_layout(normal(distances.shape(), x.device(), distances.dtype()));
  distances.backward(ddistances);
  const reference::NearestGrads expected = reference::knn_backward(ddistances, x, y, k, options);
  expect_rounded(x.grad() / unit, expected.dx / unit);
  expect_rounded(y.grad() / unit, expected.dy / unit);
}

DEVICE_TEST("knn: gradients of a worked example, in which padding adds nothing") {
  const auto expect_gradients = [&](Metric metric, const std::vector<double>& dx,
                                    const std::vector<double>& dy) {
    const Tensor x = leaf(floats({2, 0}, {1, 2}, device));
    const Tensor y = leaf(floats({0, 4, 1, 0}, {2, 2}, device));
    const Knn found = knn(x, y, 4, {.metric = metric});
    expect_values(found.indices, {1, 0, -1, -1});
    CHECK_FALSE(found.indices.requires_grad());
    found.distances.backward(floats({1, 10, kNan, kInf}, {1, 4}, device));
    expect_values(x.grad(), dx);
    expect_values(y.grad(), dy);
  };
  expect_gradients(Metric::euclidean, {42, -80}, {-40, 80, -2, 0});
  expect_gradients(Metric::inner_product, {-1, -40}, {-20, 0, -2, 0});
  expect_gradients(Metric::cosine, {0, -5}, {-2.5, 0, 0, 0});
}

DEVICE_TEST("knn: gradients equal the reference for any shapes, strides, dtypes and options") {
  for_each_seed(90, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t features = any_of(std::array{0, 1, 1, 3, 40});
    const auto points = [&](int64_t rows) {
      const Tensor values = normal({rows, features}, device, dtype);
      return any_layout(features == 1 && any_bool() ? values.squeeze(1) : values);
    };
    const Tensor x = points(any_of(std::array{0, 1, 7, 150}));
    const Tensor y = points(any_of(std::array{0, 1, 5, 50, 600}));
    expect_gradients_like_reference(x, y, any_between(0, 9), any_knn_options(x, y));
  });
}

DEVICE_TEST("knn: gradients match finite differences") {
  const Tensor x = normal({7, 3}, device);
  const Tensor y = normal({5, 3}, device);
  for (const Metric metric : kMetrics) {
    INFO(metric_name(metric));
    const auto distances = [&](const Tensors& in) {
      return knn(in.front(), in.back(), 3, {.metric = metric, .exclude_self = true}).distances;
    };
    expect_right_gradients(distances, {x, y});
    expect_right_gradients(distances, {leaf(x), y});
    expect_right_gradients(distances, {x, leaf(y)});
    expect_right_gradients(distances, {x});
  }
}

DEVICE_TEST("knn: gradients keep their digits far from the origin, and at any scale") {
  const Tensor x = normal({20, 5}, device);
  const Tensor y = normal({30, 5}, device);
  expect_gradients_like_reference(x + 1e6, y + 1e6, 4, {});
  expect_gradients_like_reference(x.to(f64) + 1e14, y.to(f64) + 1e14, 4, {});
  expect_gradients_like_reference(x + 1e6, y + 1e6, 4, {.metric = Metric::cosine}, 1e-13);
  for (const double scale : {1e-30, 1e30}) {
    expect_gradients_like_reference(scale * x, scale * y, 4, {}, scale);
    expect_gradients_like_reference(scale * x, scale * y, 4, {.metric = Metric::inner_product}, scale);
    expect_gradients_like_reference(scale * x, scale * y, 4, {.metric = Metric::cosine}, 1 / scale);
  }
}

DEVICE_TEST("knn: under cosine a zero vector gives and gets no gradient") {
  const Tensor x = leaf(floats({0, 0, 2, 0}, {2, 2}, device));
  const Tensor y = leaf(floats({0, 0, 0, 4, kNan, 1}, {3, 2}, device));
  const Knn found = knn(x, y, 3, {.metric = Metric::cosine});
  expect_values(found.indices, {0, 1, 2, 0, 1, 2});
  // The last pair is masked, so its NaN stays out too.
  found.distances.backward(floats({1, kInf, 1, kNan, 1, 0}, {2, 3}, device));
  expect_values(x.grad(), {0, 0, 0, -0.5});
  expect_values(y.grad(), {0, 0, -0.25, 0, 0, 0});
}

DEVICE_TEST("knn: an index gives a gradient to the queries alone") {
  for (const Metric metric : kMetrics) {
    const Tensor x = leaf(normal({6, 4}, device));
    const Tensor y = leaf(normal({9, 4}, device));
    const KnnIndex index(y, metric);
    CHECK_FALSE(index.search(x.detach(), 3).distances.requires_grad());
    sum(index.search(x, 3).distances).backward();
    expect_rounded(x.grad(), reference::knn_backward(ones({6, 3}), x, y, 3, {.metric = metric}).dx);
    CHECK_FALSE(y.grad().defined());
  }
}

DEVICE_TEST("knn: checkpoint notices a changed metric") {
  const Tensor x = leaf(normal({6, 4}, device));
  Metric metric = Metric::cosine;
  const Tensor distances =
      checkpoint([&](const Tensors& in) { return knn(in[0], in[0], 2, {.metric = metric}).distances; }, {x});
  metric = Metric::euclidean;
  EXPECT_ERROR(sum(distances).backward(), "checkpoint: the function must do the same");
}

DEVICE_TEST("knn: backward holds nothing of size N x k x F, and gives the same bits each run [slow]") {
  constexpr int64_t kQueries = 2003;
  constexpr int64_t kPoints = 100;
  constexpr int64_t kFeatures = 250;
  // Every query chooses every point. The terms fill three chunks.
  const Tensor x = normal({kQueries, kFeatures}, device);
  Tensor y = leaf(normal({kPoints, kFeatures}, device));
  const Tensor distances = knn(x, y, kPoints).distances;
  const Tensor ddistances = normal(distances.shape(), device);
  const size_t live = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  distances.backward(ddistances, {.retain_tape = true});
  CHECK(memory_stats(device).peak_bytes - live < sizeof(float) * kQueries * kPoints * kFeatures / 2);
  const Tensor first = y.grad();
  expect_rounded(first, reference::knn_backward(ddistances, x, y, kPoints).dy);
  y.clear_grad();
  distances.backward(ddistances);
  expect_same_bits(y.grad(), first);
}

}  // namespace
}  // namespace backreel::testing
