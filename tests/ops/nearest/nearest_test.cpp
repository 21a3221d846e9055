#include "tests/ops/nearest/nearest_testing.h"

namespace backreel::testing {
namespace {

struct Counts {
  int64_t queries, points;
};

void expect_nearest_like_other_kernels(const Tensor& x, const Tensor& y, const Tensor& batch_x,
                                       const Tensor& batch_y) {
  const Nearest found = nearest_with_distances(x, y, batch_x, batch_y);
  expect_same_bits(nearest(x, y, batch_x, batch_y), found.indices);
  expect_same_bits(with_plain_kernels([&] { return nearest(x, y, batch_x, batch_y); }), found.indices);
  expect_both_forms_give(found, x, y, batch_x, batch_y, {.direct = true});
  const Tensor rows = sampled_rows(x.size(0));
  const Nearest expected =
      expected_nearest(index_select(x, 0, rows), y, index_select(batch_x, 0, rows), batch_y);
  expect_same_bits(index_select(found.indices, 0, rows), expected.indices);
  expect_same_bits(index_select(found.squared_distances, 0, rows), expected.squared_distances);
}

using Expectation = void (*)(const Tensor&, const Tensor&, const Tensor&, const Tensor&);

void run_grid(const std::vector<Counts>& grid, Device device, Expectation expect) {
  for (const Counts& counts : grid) {
    for (const int64_t features : {8, 64, 200}) {
      const Tensor x = normal({counts.queries, features}, device);
      const Tensor y = normal({counts.points, features}, device);
      for (int64_t groups = 1; groups <= std::min<int64_t>(counts.points, 32); groups *= 2) {
        INFO(counts.queries, " x ", counts.points, ", F ", features, ", groups ", groups);
        expect(x, y, even_ids(counts.queries, groups, device), even_ids(counts.points, groups, device));
      }
    }
  }
}

void expect_answers(const Tensor& x, const Tensor& y, const std::vector<double>& answers) {
  with_each_kernel(x.device(), [&] { expect_values(nearest(x, y), answers); });
}

DEVICE_TEST("nearest: the small grid") {
  run_grid({{256, 128}, {1024, 512}, {255, 127}, {256, 5}, {1024, 5}, {4096, 5}, {255, 5}}, device,
           expect_nearest_like_reference);
}

DEVICE_TEST("nearest: the middle of the grid [slow]") {
  run_grid({{4096, 2048}}, device, expect_nearest_like_reference);
}

GPU_TEST("nearest: the large grid [slow]") {
  run_grid({{8192, 4096}, {8192, 8192}, {8201, 4103}, {32000, 32000}}, device,
           expect_nearest_like_other_kernels);
}

DEVICE_TEST("nearest: any shapes, strides and dtypes") {
  for_each_seed(80, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t features = any_of(std::array{0, 1, 2, 7, 8, 9, 40});
    // Coarse points tie often, and distant ones cancel in the expanded form.
    const double offset = any_of(std::array{0.0, 1000.0});
    const bool coarse = any_bool();
    const auto points = [&](int64_t rows) {
      const Tensor values = normal({rows, features}, device, f64);
      return any_layout(((coarse ? values.to(i32).to(f64) : values) + offset).to(dtype));
    };
    const Tensor x = points(any_between(0, 150));
    const Tensor y = points(any_between(1, 150));
    expect_nearest_like_reference(x, y);

    // The ids skip values, and some are found only in y.
    const auto sorted = [](const Tensor& ids) {
      return topk(ids.to(f64), ids.numel(), {.largest = false}).values.to(i64);
    };
    const Tensor batch_y = sorted(randint(0, 12, {y.size(0)}) * 3);
    const Tensor batch_x = sorted(index_select(batch_y, 0, randint(0, y.size(0), {x.size(0)})));
    expect_nearest_like_reference(x, y, any_index_form(batch_x, device), any_index_form(batch_y, device));
  });
}

DEVICE_TEST("nearest: 70000 groups [slow]") {
  expect_nearest_like_reference(normal({70000, 3}, device), normal({140001, 3}, device),
                                even_ids(70000, 70000, device), even_ids(140001, 70000, device));
}

DEVICE_TEST("nearest: exact far from the origin") {
  expect_answers(floats({512695}, {1}, device), floats({512804, 512696}, {2}, device), {1});
  expect_answers(floats({0, 0}, {1, 2}, device), floats({3e5, 3e5, 1e5, 1e5}, {2, 2}, device), {1});
  expect_answers(floats({0}, {1}, device, f16), floats({300, 260}, {2}, device, f16), {1});
  expect_answers(floats({0}, {1}, device), floats({3e38, 2e38}, {2}, device), {1});
  expect_answers(floats({0}, {1}, device), floats({3e-44, 2e-44}, {2}, device), {1});
}

DEVICE_TEST("nearest: sums in feature order without fusing") {
  // Each point's permutations are equally far in exact arithmetic, so rounding alone decides.
  for_each_seed(20, [&] {
    const Tensor point = normal({6}, device, f64);
    const Tensor orders = topk(normal({70, 6}, device), 6).indices;
    expect_nearest_like_reference(zeros({1, 6}, {.dtype = f64, .device = device}),
                                  gather(point.expand({70, 6}), 1, orders));
  });
}

DEVICE_TEST("nearest: the lowest index wins a tie") {
  const Tensor y = ones({200, 3}, {.device = device});
  y.slice(0, 0, 77).fill_(5);
  expect_answers(zeros({2, 3}, {.device = device}), y, {77, 77});
}

DEVICE_TEST("nearest: NaN loses, and the answer stays in the batch") {
  expect_answers(floats({0}, {1}, device), floats({kNan, kInf, kNan}, {3}, device), {1});
  with_each_kernel(device, [&] {
    expect_values(nearest(floats({kNan, 0}, {2}, device), floats({0, 1, 2, kNan, kNan}, {5}, device),
                          integers({1, 2}, device), integers({0, 1, 1, 2, 2}, device)),
                  {1, 3});
  });
}

DEVICE_TEST("nearest: a missing batch vector is all zeros") {
  const Tensor x = leaf(floats({9}, {1}, device));
  const Tensor found = nearest(x, floats({0, 5, 9}, {3}, device), {}, integers({0, 0, 1}, device));
  expect_same_bits(found, integers({1}, device));
  CHECK_FALSE(found.requires_grad());
}

DEVICE_TEST("nearest: bad ids are refused, and the next call works") {
  const Tensor x = floats({0, 1, 2}, {3}, device);
  const Tensor y = floats({0, 2}, {2}, device);
  const auto search = [&](const std::vector<int64_t>& ids_x, const std::vector<int64_t>& ids_y) {
    return nearest(x, y, integers(ids_x, device), integers(ids_y, device));
  };
  EXPECT_ERROR(nearest(x, y, tensor({0, 1, 2}), tensor({0, 2})),
               "nearest: every id in batch_x needs a row in y");
  with_each_kernel(device, [&] {
    EXPECT_FAULT(search({0, 1, 2}, {0, 2}),
                 "nearest: every id in batch_x needs a row in y, but id 1 (row 1 of x)");
    EXPECT_FAULT(search({0, 2, 0}, {0, 2}), "nearest: batch_x must be sorted, but batch_x[2] is 0 after 2");
    EXPECT_FAULT(search({0, 0, 2}, {2, 0}), "nearest: batch_y must be sorted");
    EXPECT_FAULT(search({-1, 0, 0}, {0, 0}), "nearest: batch_x must not be negative, but batch_x[0] is -1");
    expect_values(search({0, 2, 2}, {0, 2}), {0, 1, 1});
  });
}

DEVICE_TEST("nearest: bad arguments are refused") {
  const Tensor x = normal({3, 2}, device);
  EXPECT_ERROR(nearest(x, normal({4, 5}, device)), "nearest: x and y must have the same number of features");
  EXPECT_ERROR(nearest(x, x, tensor({0, 0})), "nearest: batch_x must have one id for each row of f32[3,2]");
  EXPECT_ERROR(nearest(x, normal({0, 2}, device)), "nearest: y must have a row to choose, but is f32[0,2]");
  EXPECT_ERROR(nearest(x.unsqueeze(0), x), "nearest: x must be [rows, F] or [rows], but is f32[1,3,2]");
  EXPECT_ERROR(nearest(x, x.to(f16)), "nearest: x and y must have one dtype");
  EXPECT_ERROR(nearest(x, {}), "nearest: y must hold a tensor");
}

}  // namespace
}  // namespace backreel::testing
