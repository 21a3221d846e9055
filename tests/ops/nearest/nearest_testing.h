#pragma once

#include "tests/support/testing.h"

// What the tests of `nearest` share.
namespace backreel::testing {

// The id of each row, where batch i has sizes[i] rows.
inline Tensor ids_of_batches(const std::vector<int64_t>& sizes, Device device) {
  std::vector<int64_t> ids;
  for (int64_t batch = 0; batch < std::ssize(sizes); ++batch) ids.insert(ids.end(), sizes[batch], batch);
  return integers(ids, device);
}

// Rows divided evenly, with the remainder to the first groups.
inline Tensor even_ids(int64_t rows, int64_t groups, Device device) {
  std::vector<int64_t> sizes(rows % groups, (rows / groups) + 1);
  sizes.resize(groups, rows / groups);
  return ids_of_batches(sizes, device);
}

// The reference's answer as the kernels store it: rounded once, and with one pattern of bits for NaN.
inline Nearest expected_nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x = {},
                                const Tensor& batch_y = {}) {
  const auto [distances, indices] = reference::nearest_with_distances(x, y, batch_x, batch_y);
  return {.squared_distances = where(distances >= 0, distances, kNan).to(x.dtype() == f64 ? f64 : f32),
          .indices = indices};
}

inline void expect_both_forms_give(const Nearest& expected, const Tensor& x, const Tensor& y,
                                   const Tensor& batch_x = {}, const Tensor& batch_y = {},
                                   const NearestOptions& options = {}) {
  CAPTURE(options.direct);
  expect_same_bits(nearest(x, y, batch_x, batch_y, options), expected.indices);
  const Nearest found = nearest_with_distances(x, y, batch_x, batch_y, options);
  expect_same_bits(found.indices, expected.indices);
  expect_same_bits(found.squared_distances, expected.squared_distances);
}

inline void expect_nearest_like_reference(const Tensor& x, const Tensor& y, const Tensor& batch_x = {},
                                          const Tensor& batch_y = {}) {
  const Nearest expected = expected_nearest(x, y, batch_x, batch_y);
  with_each_kernel_choice([&] { expect_both_forms_give(expected, x, y, batch_x, batch_y); });
  expect_both_forms_give(expected, x, y, batch_x, batch_y, {.direct = true});
}

}  // namespace backreel::testing
