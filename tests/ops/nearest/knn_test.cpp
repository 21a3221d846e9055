#include <map>

#include "tests/ops/nearest/knn_testing.h"

namespace backreel::testing {
namespace {

void expect_answers(const Tensor& x, const Tensor& y, int64_t k, const KnnOptions& options,
                    const std::vector<double>& indices, const std::vector<double>& distances,
                    Where where = Where::current()) {
  const Knn found = knn(x, y, k, options);
  CHECK(found.indices.shape() == Shape{x.size(0), k});
  expect_values(found.indices, indices, where);
  expect_values(found.distances, distances, where);
  expect_knn_like_reference(x, y, k, options, where);
}

DEVICE_TEST("knn: a worked example of each metric") {
  for (const DType dtype : kFloats) {
    const Tensor x = floats({2, 0, 0, -1}, {2, 2}, device, dtype);
    const Tensor y = floats({0, 1, 1, 0, -3, 0, 4, 0}, {4, 2}, device, dtype);
    expect_answers(x, y, 3, {}, {1, 3, 0, 1, 0, 2}, {1, 4, 5, 2, 4, 10});
    expect_answers(x, y, 3, {.metric = Metric::inner_product}, {3, 1, 0, 1, 2, 3}, {-8, -2, 0, 0, 0, 0});
    expect_answers(x, y, 3, {.metric = Metric::cosine}, {1, 3, 0, 1, 2, 3}, {0, 0, 1, 1, 1, 1});
  }
}

DEVICE_TEST("knn: exact far from the origin") {
  expect_answers(floats({512695}, {1}, device), floats({512804, 512696, 512697}, {3}, device), 2, {}, {1, 2},
                 {1, 4});
}

DEVICE_TEST("knn: copies of one point give the lowest other indices") {
  const Tensor y = normal({1, 3}, device).expand({10000, 3});
  const Tensor x = device.is_cuda() ? y : y.slice(0, 0, 40);
  const Tensor ranks = arange(5).unsqueeze(0);
  const Tensor expected = ranks + (ranks >= arange(x.size(0)).unsqueeze(1)).to(i64);
  with_each_kernel_choice([&] {
    for (const Metric metric : kMetrics) {
      expect_same_bits(knn(x, y, 5, {.metric = metric, .exclude_self = true}).indices, expected);
    }
  });
}

DEVICE_TEST("knn: NaN ranks after infinity, and padding after NaN") {
  expect_answers(floats({0, kNan}, {2}, device), floats({kNan, kInf, 2, kNan}, {4}, device), 5, {},
                 {2, 1, 0, 3, -1, 0, 1, 2, 3, -1}, {4, kInf, kNan, kNan, kInf, kNan, kNan, kNan, kNan, kInf});
  expect_answers(floats({1}, {1}, device), floats({kNan, -kInf, kInf}, {3}, device), 3,
                 {.metric = Metric::inner_product}, {2, 1, 0}, {-kInf, kInf, kNan});
}

DEVICE_TEST("knn: under cosine a zero vector is at distance 1 from everything") {
  expect_answers(floats({0, 3}, {2}, device), floats({kNan, -1, 0, 2}, {4}, device), 4,
                 {.metric = Metric::cosine}, {0, 1, 2, 3, 3, 2, 1, 0}, {1, 1, 1, 1, 0, 1, 2, kNan});
}

DEVICE_TEST("knn: short and empty batches are padded") {
  const Tensor x = floats({0, 0, 0}, {3}, device);
  const Tensor y = floats({1, 3, 2}, {3}, device);
  KnnOptions options{.batch_x = integers({0, 1, 2}, device), .batch_y = integers({0, 2, 2}, device)};
  expect_answers(x, y, 2, options, {0, -1, -1, -1, 2, 1}, {1, kInf, kInf, kInf, 4, 9});
  options.exclude_self = true;
  expect_answers(x, y, 2, options, {-1, -1, -1, -1, 1, -1}, {kInf, kInf, kInf, kInf, 9, kInf});
  expect_answers(x, y.slice(0, 0, 0), 1, {}, {-1, -1, -1}, {kInf, kInf, kInf});
  expect_answers(x, y, 0, {}, {}, {});
  expect_answers(x.slice(0, 0, 0), y, 2, {}, {}, {});
}

DEVICE_TEST("knn: any shapes, strides, dtypes and options") {
  for_each_seed(device.is_cuda() ? 300 : 100, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t features = any_of(std::array{0, 1, 1, 2, 7, 8, 9, 40});
    // Coarse points tie often, and distant ones cancel in the expanded form.
    const double offset = any_of(std::array{0.0, 1000.0});
    const double steps = any_of(std::array{1.0, 1e6});
    const auto points = [&](int64_t rows) {
      const Tensor values = (steps * normal({rows, features}, device, f64)).to(i32).to(f64) / steps;
      return any_layout(((features == 1 && any_bool() ? values.squeeze(1) : values) + offset).to(dtype));
    };
    const Tensor y = points(any_between(0, any_bool() ? 20 : 200));
    const Tensor x = any_between(0, 3) == 0 ? y : points(any_between(0, 80));
    const int64_t k = any_between(0, any_bool() ? 8 : y.size(0) + 3);
    expect_knn_like_reference(x, y, k, any_knn_options(x, y));
  });
}

DEVICE_TEST("knn: k from 1 to more than the points") {
  const Tensor y = normal({1100, 20}, device);
  const Tensor x = y.slice(0, 0, device.is_cuda() ? 300 : 9);
  size_t turn = 0;
  for (const int64_t k : {1, 2, 15, 16, 17, 31, 32, 33, 64, 100, 128, 129, 256, 257, 700, 1099, 1100, 2100}) {
    expect_knn_like_reference(x, y, k, {.metric = kMetrics[turn % kMetrics.size()]});
    expect_knn_like_reference(x, y, k, {.metric = kMetrics[++turn % kMetrics.size()], .exclude_self = true});
  }
}

DEVICE_TEST("knn: sums in feature order without fusing") {
  // A point's permutations are equally far in exact arithmetic, so rounding alone ranks them.
  const Tensor orders = topk(normal({70, 6}, device), 6).indices;
  for (const Metric metric : kMetrics) {
    const Tensor y = gather(normal({6}, device, f64).expand({70, 6}), 1, orders);
    expect_knn_like_reference(normal({5, 1}, device, f64).expand({5, 6}), y, 20, {.metric = metric});
  }
}

// In f64 on the CPU. nearest_hard_data_test.cpp draws such data at random, and in batches.
std::map<std::string, Tensor> hard_clouds(int64_t rows, int64_t features, DType dtype) {
  const Tensor noise = normal({rows, features}, Device::cpu(), f64);
  const Tensor row = arange(rows).unsqueeze(1);
  const Tensor centres = normal({7, features}, Device::cpu(), f64);
  const Tensor copies = index_select(centres, 0, randint(0, 7, {rows}));
  const Tensor lattice = randint(-1, 2, noise.shape()).to(f64);
  const Tensor few = rand(noise.shape()) < 0.1 / static_cast<double>(features);
  return {{"an offset of 1e6", noise + 1e6},
          {"duplicates", copies},
          {"one ulp apart", 1.5 + ((dtype == f64 ? 0x1p-52 : 0x1p-23) * lattice)},
          {"one outlier", where(row == 11, 1e12 * noise, noise)},
          {"NaN", where(few, kNan, noise)},
          {"infinities", where(few, kInf * noise, noise)},
          {"zero vectors", where(rand({rows, 1}) < 0.3, 0.0, noise)},
          {"tight clusters", copies + (1e-4 * noise)},
          {"sorted clusters", index_select(centres, 0, even_ids(rows, 7, Device::cpu())) + (1e-2 * noise)},
          {"a lattice", lattice},
          {"a tiny scale", (dtype == f64 ? 1e-162 : 1e-40) * noise},
          {"a huge scale", (dtype == f64 ? 3e153 : 1e37) * noise},
          {"a scale for each row", pow(10, randint(-30, 31, {rows, 1}).to(f64)) * noise}};
}

DEVICE_TEST("knn: each metric on hard clouds") {
  for (const DType dtype : {f32, f64}) {
    for (const auto& cloud : hard_clouds(device.is_cuda() ? 3000 : 400, 19, dtype)) {
      INFO(cloud.first);
      const Tensor y = cloud.second.to(dtype).to(device);
      const Tensor x = y.slice(0, 0, device.is_cuda() ? 300 : 30);
      for (const Metric metric : kMetrics) {
        expect_knn_like_reference(x, y, any_between(2, 20), {.metric = metric, .exclude_self = any_bool()});
      }
    }
  }
}

GPU_TEST("knn: the large shapes [slow]") {
  constexpr std::array<std::array<int64_t, 4>, 5> kCases{{{8192, 65536, 128, 16},
                                                          {10000, 1000000, 128, 10},
                                                          {8192, 50257, 768, 10},
                                                          {8192, 65536, 128, 100},
                                                          {131072, 131072, 3, 16}}};
  for (const auto& [queries, points, features, k] : kCases) {
    const Tensor x = normal({queries, features}, device);
    const Tensor y = normal({points, features}, device);
    const Tensor rows = sampled_rows(queries);
    for (const Metric metric : kMetrics) {
      const Knn found = knn(x, y, k, {.metric = metric});
      INFO(x.shape(), " in ", y.shape(), ", k ", found.indices.size(1), ", ", metric_name(metric));
      const auto on_rows = [&](const Tensor& chosen) {
        return Knn{index_select(found.distances, 0, chosen), index_select(found.indices, 0, chosen)};
      };
      expect_same_neighbours(found, knn(x, y, k, {.metric = metric, .direct = true}));
      expect_same_neighbours(on_rows(rows), expected_knn(index_select(x, 0, rows), y, k, {.metric = metric}));
      const KnnIndex index(y, metric);
      expect_same_neighbours(index.search(x, k), found);
      expect_same_neighbours(index.search(x.slice(0, 0, 1), k), on_rows(arange(1)));
    }
  }
}

DEVICE_TEST("knn: bad ids are refused, and the next call works") {
  const Tensor x = leaf(floats({0, 1, 3}, {3}, device));
  const auto search = [&](const std::vector<int64_t>& ids_x, const std::vector<int64_t>& ids_y) {
    const Knn found = knn(x, x, 2, {.batch_x = integers(ids_x, device), .batch_y = integers(ids_y, device)});
    sum(found.distances).backward();
    return found.indices;
  };
  EXPECT_ERROR(knn(x, x, 2, {.batch_y = tensor({1, 0, 0})}), "knn: batch_y must be sorted");
  with_each_kernel(device, [&] {
    EXPECT_FAULT(search({0, 2, 0}, {0, 2, 2}), "knn: batch_x must be sorted, but batch_x[2] is 0 after 2");
    EXPECT_FAULT(search({0, 0, 2}, {2, 0, 0}), "knn: batch_y must be sorted");
    EXPECT_FAULT(search({-1, 0, 0}, {0, 0, 0}), "knn: batch_x must not be negative, but batch_x[0] is -1");
    EXPECT_FAULT(search({0, 0, 0}, {-3, 0, 0}), "knn: batch_y must not be negative, but batch_y[0] is -3");
    expect_values(search({0, 2, 2}, {0, 2, 2}), {0, -1, 1, 2, 2, 1});
  });
}

DEVICE_TEST("knn: bad arguments are refused") {
  const Tensor x = normal({3, 2}, device);
  EXPECT_ERROR(knn(x, x, -1), "knn: k must not be negative, but is -1");
  EXPECT_ERROR(knn(x, x, int64_t{1} << 62), "the size of shape [3,4611686018427387904] overflows");
  EXPECT_ERROR(knn(x, normal({4, 5}, device), 1), "knn: x and y must have the same number of features");
  EXPECT_ERROR(knn(x, x, 1, {.batch_x = tensor({0, 0})}),
               "knn: batch_x must have one id for each row of f32[3,2]");
  EXPECT_ERROR(knn(x, x, 1, {.batch_y = zeros({3})}), "knn: batch_y must");
  EXPECT_ERROR(knn(x, x.unsqueeze(0), 1), "knn: y must be [rows, F] or [rows], but is f32[1,3,2]");
  EXPECT_ERROR(knn(x, x.to(f16), 1), "knn: x and y must have one dtype");
  EXPECT_ERROR(knn(x.to(i32), x.to(i32), 1), "knn: x must");
  EXPECT_ERROR(knn(x, {}, 1), "knn: y must hold a tensor");

  EXPECT_ERROR(KnnIndex(Tensor()), "KnnIndex: y must hold a tensor");
  EXPECT_ERROR(KnnIndex(x.to(i32)), "KnnIndex: y must");
  EXPECT_ERROR(KnnIndex(x.unsqueeze(0)), "KnnIndex: y must be [rows, F] or [rows]");
  const KnnIndex index(x);
  EXPECT_ERROR(index.search(x, -1), "KnnIndex::search: k must not be negative");
  EXPECT_ERROR(index.search(x.to(f64), 1), "KnnIndex::search: x and y must have one dtype");
  EXPECT_ERROR(index.search(x.select(0, 0), 1),
               "KnnIndex::search: x and y must have the same number of features");
}

DEVICE_TEST("knn: an index serves any queries, and a later write to y does not change it") {
  for (const Metric metric : kMetrics) {
    with_each_kernel_choice([&] {
      Tensor y = normal({700, 24}, device);
      const Tensor original = y.clone();
      const KnnIndex index(y, metric);
      y.fill_(kNan);
      // The index cannot know the queries' scale or offset.
      for (const double scale : {1.0, 1e-20, 300.0, 1e20}) {
        const Tensor x = scale * (normal({any_of(std::array{1, 2, 40}), 24}, device) + any_between(0, 9));
        const int64_t k = any_between(1, 40);
        expect_same_neighbours(index.search(x, k), expected_knn(x, original, k, {.metric = metric}));
      }
    });
  }
}

DEVICE_TEST("knn: a captured search follows its inputs") {
  const Tensor points = normal({900, 24}, device);
  for (const Metric metric : kMetrics) {
    with_each_kernel(device, [&] {
      const KnnIndex index(points, metric);
      const MultiFunction step = [&](const Tensors& in) {
        const Tensor y = leaf(in[1]);
        const Knn found = knn(in[0], y, 7, {.batch_x = in[2], .batch_y = in[3], .metric = metric});
        found.distances.backward(ones_like(found.distances));
        const Knn indexed = index.search(in[0], 5);
        return Tensors{found.indices, found.distances.detach(), y.grad(), indexed.indices, indexed.distances};
      };
      const MultiFunction captured = capture(device, step);
      // The last points are all one, so a filter can rule none of them out.
      for (const double spread : {1.0, 50.0, 0.0}) {
        const Tensors in{normal({70, 24}, device), 1 + (spread * normal({500, 24}, device)),
                         ids_of_batches(sizes_between(any_boundaries(70, 3)), device),
                         ids_of_batches(sizes_between(any_boundaries(500, 3)), device)};
        const Tensors replayed = captured(in);
        const Tensors eager = step(in);
        for (size_t i = 0; i < eager.size(); ++i) expect_same_bits(replayed[i], eager[i]);
      }
    });
  }
}

}  // namespace
}  // namespace backreel::testing
