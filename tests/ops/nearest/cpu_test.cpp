#include "ops/nearest/cpu/bound.h"
#include "tests/ops/nearest/nearest_testing.h"
#include "tests/support/cpu_testing.h"

// White-box cases for the CPU's filter.
namespace backreel::testing {
namespace {

using detail::cpu::IntegerBound;

// Both rows lie just under half a step from whole numbers in every feature, on the sides that face each
// other. So packing moves them apart by all that it can.
CPU_TEST("nearest on the CPU: the threshold holds against the worst rounding, and is tight") {
  for (const int64_t features : {1, 3, 200, 8192}) {
    for (const int64_t gap : {1, 2, 150}) {
      const IntegerBound bound(1, features);
      const int64_t query = -70;
      const int64_t point = query + gap;
      const double distance = features * std::pow(gap - 0.99999, 2);
      const auto query_square = static_cast<int32_t>(features * query * query);
      const int64_t score = (features * point * point / 2) - (features * query * point);
      const int32_t threshold = bound.threshold(distance, query_square);
      CHECK(score <= threshold);
      CHECK(threshold - score <= 2 + (features * gap / 400));
    }
  }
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

}  // namespace
}  // namespace backreel::testing
