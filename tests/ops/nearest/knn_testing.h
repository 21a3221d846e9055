#pragma once

#include "tests/ops/nearest/nearest_testing.h"

// What the tests of `knn` share.
namespace backreel::testing {

inline constexpr std::array kMetrics{Metric::euclidean, Metric::inner_product, Metric::cosine};

inline std::string metric_name(Metric metric) {
  return std::array{"euclidean", "inner product", "cosine"}[static_cast<size_t>(metric)];
}

// The reference's answer as the kernels store it.
inline Knn expected_knn(const Tensor& x, const Tensor& y, int64_t k, const KnnOptions& options = {}) {
  const auto [distances, indices] = reference::knn(x, y, k, options);
  return {.distances = distances.to(x.dtype() == f64 ? f64 : f32), .indices = indices};
}

inline void expect_same_neighbours(const Knn& found, const Knn& expected, Where where = Where::current()) {
  expect_same_bits(found.indices, expected.indices, where);
  expect_same_bits(found.distances, expected.distances, where);
}

// With each choice of kernel, with `direct`, and through a KnnIndex if the options allow one.
inline void expect_knn_like_reference(const Tensor& x, const Tensor& y, int64_t k, KnnOptions options = {},
                                      Where where = Where::current()) {
  INFO(x.shape(), " in ", y.shape(), " of ", x.dtype(), ", k ", k, ", ", metric_name(options.metric),
       ", exclude_self ", options.exclude_self);
  const Knn expected = expected_knn(x, y, k, options);
  options.direct = false;
  with_each_kernel_choice([&] {
    expect_same_neighbours(knn(x, y, k, options), expected, where);
    if (options.batch_x.defined() || options.batch_y.defined() || options.exclude_self) return;
    INFO("through an index");
    expect_same_neighbours(KnnIndex(y, options.metric).search(x, k), expected, where);
  });
  INFO("direct");
  options.direct = true;
  expect_same_neighbours(knn(x, y, k, options), expected, where);
}

// Sorted ids that skip values, so that a batch may be short, or lack queries or points.
inline Tensor any_sorted_ids(int64_t rows, int64_t batches, Device device) {
  return any_index_form(2 * ids_of_batches(sizes_between(any_boundaries(rows, batches)), Device::cpu()),
                        device);
}

inline KnnOptions any_knn_options(const Tensor& x, const Tensor& y) {
  KnnOptions options{.metric = any_of(kMetrics), .exclude_self = any_between(0, 2) == 0};
  const int64_t batches = any_of(std::array{0, 0, 0, 1, 3, 9});
  if (batches == 0) return options;
  options.batch_x = any_sorted_ids(x.size(0), batches, x.device());
  options.batch_y = any_sorted_ids(y.size(0), batches, x.device());
  return options;
}

}  // namespace backreel::testing
