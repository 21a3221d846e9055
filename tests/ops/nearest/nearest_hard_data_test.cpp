// Data on which a search that first rules points out in low precision could go wrong.
#include <algorithm>
#include <cmath>

#include "ops/common/kernel_override.h"
#include "tests/ops/nearest/knn_testing.h"

namespace backreel::testing {
namespace {

// The queries and points of one batch, in f64 on the CPU.
struct Batch {
  Tensor x, y;
};

// Turns a batch of normal points into one that is hard once it is rounded to the dtype.
using Hardening = std::function<Batch(const Batch&, DType)>;

Tensor normal_rows(int64_t rows, int64_t features) { return normal({rows, features}, Device::cpu(), f64); }

Tensor drawn_from(const Tensor& points, int64_t rows) {
  return index_select(points, 0, randint(0, points.size(0), {rows}));
}

Tensor whole_numbers_like(const Tensor& points, int64_t min, int64_t max) {
  return randint(min, max + 1, points.shape()).to(f64);
}

// Any count, or one near where a GPU's filter starts, fills a tile or runs out of candidate slots.
int64_t any_point_count() {
  if (any_bool()) return any_between(1, 700);
  return any_of(std::array{2, 16, 32, 128, 256, 640}) + any_between(-1, 1);
}

int64_t any_query_count() {
  if (any_bool()) return any_between(1, 600);
  return any_of(std::array{1, 16, 256, 512}) + any_between(-1, 1);
}

int64_t any_feature_count() {
  if (any_between(1, 30) == 1) return 800;
  return any_of(std::array{1, 2, 3, 8, 12, 13, 16, 17, 28, 64, 200, 333});
}

// From subnormal values to the largest.
double any_scale(DType dtype) {
  if (dtype == f16) return any_of(std::array{2e-7, 1e-5, 1e-3, 1.0, 1e3, 6e4});
  if (any_bool()) return std::pow(10.0, any_between(-30, 30));
  return any_of(std::array{dtype == f32 ? 1e-42 : 1e-39, 1e-30, 1e-20, 1e19, 1e30, 3e38});
}

Batch kept_finite(const Batch& batch, DType dtype) {
  const double largest = dtype == f16 ? 65504 : 3.3e38;
  return {clamp(batch.x, -largest, largest), clamp(batch.y, -largest, largest)};
}

// Each coordinate is rounded to the dtype, and then stays or moves to a neighbouring value.
Tensor within_one_ulp(const Tensor& points, DType dtype) {
  const Tensor rounded = points.to(dtype);
  const std::vector<int> steps = randint(-1, 2, points.shape()).to_vector<int>();
  const auto step_each = [&steps](auto* bits) {
    for (size_t i = 0; i < steps.size(); ++i) bits[i] += steps[i];
  };
  if (dtype == f32) {
    step_each(static_cast<uint32_t*>(rounded.raw_data()));
  } else {
    step_each(static_cast<uint16_t*>(rounded.raw_data()));
  }
  return rounded.to(f64);
}

// Selects a few rows, many or all; in each, one coordinate or every one.
Tensor any_mask(const Tensor& points) {
  const Tensor rows = rand({points.size(0), 1}) < any_of(std::array{0.0, 0.01, 0.01, 0.1, 0.5, 0.99, 1.0});
  const Tensor one_in_each_row = arange(points.size(1)) == randint(0, points.size(1), {points.size(0), 1});
  return any_bool() ? rows : rows & one_in_each_row;
}

Batch with_some_replaced(const Batch& batch, double value) {
  return {where(any_mask(batch.x), value, batch.x), where(any_mask(batch.y), value, batch.y)};
}

// The sizes are aimed at the GPU's filter, so the CPU gets only a few seeds.
void for_each_seed_and_dtype(Device device, int gpu_seeds, const std::function<void(DType)>& property) {
  constexpr std::array kNarrowFloats{f32, bf16, f32, f16};
  size_t turn = 0;
  for_each_seed(device.is_cuda() ? gpu_seeds : std::ssize(kNarrowFloats), [&] {
    const DType dtype = kNarrowFloats[turn++ % kNarrowFloats.size()];
    CAPTURE(dtype);
    // A large GPU would give each block of the filter a single tile.
    const detail::Override forced(detail::kernel_override.multiprocessors, any_of(std::array{1, 4, 100}));
    property(dtype);
  });
}

// By `nearest`, and by `knn` with the next metric in turn.
void expect_searches_like_reference(const Tensor& x, const Tensor& y, const Tensor& batch_x,
                                    const Tensor& batch_y, size_t turn) {
  expect_nearest_like_reference(x, y, batch_x, batch_y);
  expect_knn_like_reference(x, y, any_of(std::array{1, 2, 5, 10, 16, 33, 100}),
                            {.batch_x = batch_x,
                             .batch_y = batch_y,
                             .metric = kMetrics[turn % kMetrics.size()],
                             .exclude_self = any_between(0, 3) == 0});
}

void expect_exact_search(Device device, const Hardening& harden) {
  size_t turn = 0;
  for_each_seed_and_dtype(device, 48, [&](DType dtype) {
    const int64_t features = any_feature_count();
    std::vector<int64_t> query_counts(any_of(std::array{1, 1, 2, 4}));
    std::vector<int64_t> point_counts(query_counts.size());
    std::ranges::generate(query_counts, any_query_count);
    std::ranges::generate(point_counts, any_point_count);
    INFO("F ", features, ", queries ", Shape(query_counts), ", points ", Shape(point_counts));

    Tensors xs;
    Tensors ys;
    for (size_t i = 0; i < query_counts.size(); ++i) {
      const Batch batch =
          harden({normal_rows(query_counts[i], features), normal_rows(point_counts[i], features)}, dtype);
      xs.push_back(batch.x.to(dtype));
      ys.push_back(batch.y.to(dtype));
    }
    const bool has_ids = query_counts.size() > 1 || any_bool();
    expect_searches_like_reference(cat(xs, 0).to(device), cat(ys, 0).to(device),
                                   has_ids ? ids_of_batches(query_counts, device) : Tensor(),
                                   has_ids ? ids_of_batches(point_counts, device) : Tensor(), turn++);
  });
}

DEVICE_TEST("nearest and knn on hard data: duplicates") {
  expect_exact_search(device, [](const Batch& batch, DType) -> Batch {
    const int64_t copies = any_of(std::array{2, 30, 64, 100, 1000});
    const Tensor distinct = batch.y.slice(0, 0, 1 + (batch.y.size(0) / copies));
    return {any_bool() ? batch.x : drawn_from(distinct, batch.x.size(0)),
            drawn_from(distinct, batch.y.size(0))};
  });
}

DEVICE_TEST("nearest and knn on hard data: lattices full of ties") {
  expect_exact_search(device, [](const Batch& batch, DType) -> Batch {
    const int64_t corner = any_of(std::array{0, 0, -3, 100});
    const int64_t far_corner = corner + any_of(std::array{1, 2, 6});
    return {whole_numbers_like(batch.x, corner, far_corner - 1) + any_of(std::array{0.0, 0.5, 0.5}),
            whole_numbers_like(batch.y, corner, far_corner)};
  });
}

DEVICE_TEST("nearest and knn on hard data: points one ulp apart") {
  expect_exact_search(device, [](const Batch& batch, DType dtype) -> Batch {
    const Tensor centres = normal_rows(any_of(std::array{1, 2, 10, 100}), batch.y.size(1));
    return {any_bool() ? batch.x : within_one_ulp(drawn_from(centres, batch.x.size(0)), dtype),
            within_one_ulp(drawn_from(centres, batch.y.size(0)), dtype)};
  });
}

DEVICE_TEST("nearest and knn on hard data: a scale for each batch") {
  expect_exact_search(device, [](const Batch& batch, DType dtype) {
    const double scale = any_scale(dtype);
    return kept_finite({scale * batch.x, scale * batch.y}, dtype);
  });
}

DEVICE_TEST("nearest and knn on hard data: a scale and an offset for each batch") {
  expect_exact_search(device, [](const Batch& batch, DType dtype) {
    const double scale = any_scale(dtype);
    const double spread = any_of(std::array{0.1, 0.01, dtype == f32 ? 1e-6 : 0.01});
    const Tensor offset = normal_rows(1, batch.y.size(1));
    return kept_finite({scale * (offset + (spread * batch.x)), scale * (offset + (spread * batch.y))}, dtype);
  });
}

DEVICE_TEST("nearest and knn on hard data: features of very different scale") {
  expect_exact_search(device, [](const Batch& batch, DType dtype) {
    std::vector<double> each(batch.y.size(1));
    std::ranges::generate(each, [dtype] { return any_scale(dtype); });
    const Tensor scales = tensor(each);
    if (any_bool()) return kept_finite({scales * batch.x, scales * batch.y}, dtype);
    // Large features that often tie leave the choice to the small ones.
    return kept_finite(
        {scales * whole_numbers_like(batch.x, 0, 1), scales * whole_numbers_like(batch.y, 0, 1)}, dtype);
  });
}

DEVICE_TEST("nearest and knn on hard data: tight clusters") {
  expect_exact_search(device, [](const Batch& batch, DType) -> Batch {
    const Tensor centres = normal_rows(any_of(std::array{2, 7, 50}), batch.y.size(1));
    const double spread = any_of(std::array{0.05, 1e-2, 1e-3, 1e-5});
    return {drawn_from(centres, batch.x.size(0)) + (spread * batch.x),
            drawn_from(centres, batch.y.size(0)) + (spread * batch.y)};
  });
}

DEVICE_TEST("nearest and knn on hard data: points on a sphere around the queries") {
  expect_exact_search(device, [](const Batch& batch, DType) -> Batch {
    return {any_of(std::array{0.0, 1e-6, 1e-3}) * batch.x, batch.y / sqrt(sum(square(batch.y), 1, true))};
  });
}

DEVICE_TEST("nearest and knn on hard data: outliers among the queries and the points") {
  expect_exact_search(device, [](const Batch& batch, DType dtype) {
    const auto with_outliers = [](const Tensor& points) {
      const Tensor is_outlier = arange(points.size(0)).unsqueeze(1) == any_between(0, points.size(0));
      const Tensor far = any_of(std::array{1e2, 1e4, 1e10, 1e38}) * points;
      return where(any_bool() ? is_outlier : any_mask(points), far, points);
    };
    return kept_finite({with_outliers(batch.x), with_outliers(batch.y)}, dtype);
  });
}

DEVICE_TEST("nearest and knn on hard data: queries much larger or smaller than the points") {
  expect_exact_search(device, [](const Batch& batch, DType dtype) {
    // From about 1e16 the f64 differences lose the points altogether, and the lowest index wins.
    const double ratio = any_of(std::array{30.0, 300.0, 1e4, 1e7, 1e12, 1e15, 1e17, 1e30, 1e-4, 1e-30});
    const double root = std::sqrt(ratio);
    return kept_finite({batch.x * root, batch.y / root}, dtype);
  });
}

DEVICE_TEST("nearest and knn on hard data: NaN") {
  expect_exact_search(device, [](const Batch& batch, DType) { return with_some_replaced(batch, kNan); });
}

DEVICE_TEST("nearest and knn on hard data: infinities, alone and beside NaN") {
  expect_exact_search(device, [](const Batch& batch, DType) {
    return with_some_replaced(with_some_replaced(batch, kInf), any_of(std::array{kInf, -kInf, kNan}));
  });
}

DEVICE_TEST("nearest and knn on hard data: thousands of tiny batches, with large ones among them") {
  size_t turn = 0;
  for_each_seed_and_dtype(device, 16, [&](DType dtype) {
    const int64_t batches = any_between(2000, 5000);
    std::vector<int64_t> query_counts = randint(0, 5, {batches}).to_vector<int64_t>();
    std::vector<int64_t> point_counts =
        randint(1, any_of(std::array{3, 8, 40}), {batches}).to_vector<int64_t>();
    for (int64_t large = any_between(1, 8); large > 0; --large) {
      const int64_t batch = any_of(std::array{int64_t{0}, batches - 1, any_between(0, batches - 1),
                                              any_between(0, batches - 1), batches / 2, (batches / 2) + 1});
      query_counts[batch] = any_query_count();
      point_counts[batch] = any_point_count();
    }
    const int64_t features = any_of(std::array{1, 3, 8, 13, 28});
    const Tensor offsets = any_of(std::array{0.0, 20.0}) * normal({batches, features}, device);
    const auto points_for = [&](const Tensor& ids) {
      return (index_select(offsets, 0, ids) + normal({ids.numel(), features}, device)).to(dtype);
    };
    const Tensor batch_x = ids_of_batches(query_counts, device);
    const Tensor batch_y = ids_of_batches(point_counts, device);
    const Tensor x = points_for(batch_x);
    expect_searches_like_reference(x, points_for(batch_y), batch_x, batch_y, turn++);
  });
}

}  // namespace
}  // namespace backreel::testing
