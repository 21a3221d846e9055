// The kernels are tested against the reference, so it is tested against literal values and naive loops.
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("reference: gmm and its gradients") {
  const Tensor a = leaf(floats({1, 2, 3, 4, 5, 6}, {3, 2}, device, bf16));
  const Tensor b = floats({1, 2, 3, 4, 7, 7, 7, 7, 0, 1, 2, 0}, {3, 2, 2}, device, bf16);
  const Tensor dy = floats({1, 0, 0, 1, 1, 2}, {3, 2}, device, bf16);
  const Tensor sizes = integers({2, 0, 1}, device);
  const Tensor out = reference::gmm(a, b, sizes);
  expect_same_bits(out, tensor<double>({7, 10, 15, 22, 12, 5}, {3, 2}));
  CHECK(out.device().is_cpu());
  CHECK_FALSE(out.requires_grad());
  expect_values(reference::gmm(a, b, sizes, {.trans_b = true}), {5, 11, 11, 25, 6, 10});

  const reference::GmmGrads grads = reference::gmm_backward(dy, a, b, sizes);
  expect_values(grads.da, {1, 3, 2, 4, 2, 2});
  expect_values(grads.db, {1, 3, 2, 4, 0, 0, 0, 0, 5, 10, 6, 12});
}

DEVICE_TEST("reference: gmm with an activation") {
  const Tensor a = floats({1, -2}, {2, 1}, device);
  const Tensor b = floats({3}, {1, 1, 1}, device);
  const Tensor dy = floats({5, 7}, {2, 1}, device);
  const auto expect = [&](Activation activation, double out, double da, double db) {
    expect_values(reference::gmm(a, b, tensor({2}), {.activation = activation}), {out, 0});
    const reference::GmmGrads grads =
        reference::gmm_backward(dy, a, b, tensor({2}), {.activation = activation});
    expect_values(grads.da, {da, 0});
    expect_values(grads.db, {db});
  };
  expect(Activation::relu, 3, 15, 5);
  expect(Activation::squared_relu, 9, 90, 30);
  const GmmOptions unknown{.activation = std::bit_cast<Activation>(99)};
  EXPECT_ERROR(reference::gmm(a, b, tensor({2}), unknown), "no activation number 99");
  EXPECT_ERROR(reference::gmm_backward(dy, a, b, tensor({2}), unknown), "no activation number 99");
  EXPECT_ERROR(gmm(a, b, tensor({2}), unknown), "no activation number 99");
}

DEVICE_TEST("reference: token_shift and its gradients") {
  const Tensor cu_seqlens = integers({0, 2, 3}, device);
  const Tensor cache = floats({10, 20}, {2, 1}, device, f64);
  const Shifted shifted = reference::token_shift(floats({1, 2, 4}, {1, 3, 1}, device),
                                                 {.cu_seqlens = cu_seqlens, .cache = cache});
  expect_values(shifted.y, {9, -1, 16});
  expect_values(shifted.cache, {2, 4});
  expect_values(cache, {10, 20});
  const reference::ShiftGrads grads =
      reference::token_shift_backward(floats({1, 2, 3}, {1, 3, 1}, device), cache * 10, cu_seqlens);
  expect_values(grads.dx, {1, 98, 197});
  expect_values(grads.dcache, {1, 3});
}

DEVICE_TEST("reference: nearest's distances and their gradients") {
  const Tensor x = floats({0, 0, 1, 3, 9, 9}, {3, 2}, device, bf16);
  const Tensor y = floats({1, 2, 50, 50, 6, 5}, {3, 2}, device, bf16);
  const Nearest found = reference::nearest_with_distances(x, y);
  expect_values(found.indices, {0, 0, 2});
  expect_same_bits(found.squared_distances, tensor<double>({5, 1, 25}));
  const reference::NearestGrads grads = reference::nearest_backward(floats({1, 10, 100}, {3}, device), x, y);
  expect_values(grads.dx, {-2, -4, 0, 20, 600, 800});
  expect_values(grads.dy, {2, -16, 0, 0, -600, -800});
}

DEVICE_TEST("reference: nearest and top-k") {
  expect_values(reference::nearest(floats({0, 0, 4}, {3}, device), floats({kNan, 1, -1, 9, 5}, {5}, device),
                                   tensor({0, 2, 2}), tensor({0, 0, 0, 2, 2})),
                {1, 4, 4});
  const Tensor scores = floats({9, 1, kNan, 3, 9, 8}, {6}, device);
  expect_values(reference::topk_selector(scores.reshape({1, 1, 6, 1}), {}, {}, 2), {0, 2});
  expect_values(reference::topk_selector(scores.reshape({1, 1, 3, 2}), tensor({1}, {1, 1}), {}, 3),
                {1, 2, -1, 1, 2, -1});
  expect_values(reference::topk(scores, 4).indices, {2, 0, 4, 5});
}

CPU_TEST("reference: nearest is the first minimum of sums in feature order, in batches of any size") {
  for_each_seed(10, [&] {
    const int64_t features = any_between(0, 9);
    // Few distinct values make ties, and thirds make the order of a sum matter.
    const auto points = [&](int64_t rows) { return randint(0, 4, {rows, features}).to(f64) / 3; };
    const auto ids = [](int64_t rows, int64_t batch_size) {
      std::vector<int64_t> values(rows);
      for (int64_t row = 0; row < rows; ++row) values[row] = row / batch_size;
      return values;
    };
    const int64_t queries_each = any_between(1, 90);
    const int64_t points_each = any_between(1, 30);
    const Tensor x = points(3 * queries_each);
    const Tensor y = points(3 * points_each);
    const std::vector<double> queries = x.to_vector<double>();
    const std::vector<double> candidates = y.to_vector<double>();
    std::vector<double> minima(x.size(0), kInf);
    std::vector<double> indices(x.size(0));
    for (int64_t i = 0; i < x.size(0); ++i) {
      for (int64_t j = i / queries_each * points_each; j < ((i / queries_each) + 1) * points_each; ++j) {
        double distance = 0;
        for (int64_t f = 0; f < features; ++f) {
          const double difference = queries[(i * features) + f] - candidates[(j * features) + f];
          const double squared = difference * difference;
          distance += squared;
        }
        if (distance < minima[i]) indices[i] = static_cast<double>(j);
        minima[i] = std::min(minima[i], distance);
      }
    }
    const Nearest found = reference::nearest_with_distances(x, y, tensor(ids(x.size(0), queries_each)),
                                                            tensor(ids(y.size(0), points_each)));
    expect_values(found.indices, indices);
    expect_values(found.squared_distances, minima);
  });
}

CPU_TEST("reference: nearest tells apart sums that differ only in their rounding") {
  constexpr int64_t kFeatures = 16;
  for_each_seed(40, [&] {
    // At the smallest scale the squares underflow.
    for (const double scale : {1e-160, 1.0, 1e150}) {
      std::vector<double> row = (randn({kFeatures}, {.dtype = f64}) * scale).to_vector<double>();
      std::vector<double> points;
      double minima = kInf;
      double nearest = 0;
      // The same values in each order, among points that are far.
      for (int64_t index = 0; index < 9 * kFeatures; ++index) {
        const bool is_near = index % 9 == 0;
        if (is_near) std::ranges::rotate(row, row.begin() + 1);
        double distance = 0;
        for (const double value : row) {
          points.push_back(is_near ? value : 2 * value);
          const double squared = points.back() * points.back();
          distance += squared;
        }
        if (distance < minima) nearest = static_cast<double>(index);
        minima = std::min(minima, distance);
      }
      const Tensor origin = zeros({1, kFeatures}, {.dtype = f64});
      expect_values(reference::nearest(origin, tensor(points).reshape({-1, kFeatures})), {nearest});
    }
  });
}

CPU_TEST("reference: knn is a stable sort of all the distances") {
  for_each_seed(12, [&] {
    // Small whole numbers tie often, and their sums are exact in any order.
    const Tensor x = randint(-2, 3, {any_between(1, 70), 4}).to(f64);
    const Tensor y = randint(-2, 3, {any_between(2, 70), 4}).to(f64);
    const int64_t k = any_between(1, y.size(0) - 1);
    const bool exclude_self = any_bool();
    const Tensor is_self = arange(x.size(0)).unsqueeze(1) == arange(y.size(0));
    const auto expect_sorted = [&](Metric metric, const Tensor& distances) {
      const auto [values, indices] = sort(exclude_self ? where(is_self, kInf, distances) : distances);
      const Knn found = reference::knn(x, y, k, {.metric = metric, .exclude_self = exclude_self});
      expect_exact(found.indices, indices.slice(1, 0, k));
      expect_exact(found.distances, values.slice(1, 0, k));
    };
    const Tensor products = sum(x.unsqueeze(1) * y, 2);
    const Tensor norms = sqrt(sum(x * x, 1, true)) * sqrt(sum(y * y, 1));
    expect_sorted(Metric::euclidean, sum(square(x.unsqueeze(1) - y), 2));
    expect_sorted(Metric::inner_product, 0 - products);
    expect_sorted(Metric::cosine, 1 - where(norms == 0, 0.0, products / norms));
  });
}

CPU_TEST("reference: bad arguments are refused") {
  const Tensor a = ones({4, 2});
  EXPECT_ERROR(reference::gmm(a, ones({2, 2, 2}), tensor({5, -1})),
               "reference::gmm: batch_sizes[0] must be from 0 to the 4");
  EXPECT_ERROR(reference::gmm(a, ones({2, 2, 2}), tensor({1, 2})),
               "reference::gmm: batch_sizes must add up to 4");
  EXPECT_ERROR(reference::gmm_backward(a, a, ones({1, 2, 3}), tensor({4})),
               "reference::gmm_backward: dy must be [4,3]");
  EXPECT_ERROR(reference::token_shift(a.unsqueeze(0), {.cu_seqlens = tensor({0, 5})}),
               "cu_seqlens must rise from 0 to 4");
  EXPECT_ERROR(reference::nearest(a, a, tensor({0, 0, 0, 1})),
               "reference::nearest: id 1 of batch_x has no row in y");
  EXPECT_ERROR(reference::nearest_backward(a, a, a), "reference::nearest_backward: ddistances must be [4]");
  EXPECT_ERROR(reference::knn(a, a, -1), "reference::knn: k must not be negative");
  EXPECT_ERROR(reference::knn_backward(a, a, a, 3), "reference::knn_backward: ddistances must be [4,3]");
  EXPECT_ERROR(reference::topk_selector(a, {}, {}, 1), "reference::topk_selector: scores must be");
}

}  // namespace
}  // namespace backreel::testing
