#include "tests/ops/gemm/gmm_expectations.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("gmm: the grid, one shape after another") {
  struct Case {
    int64_t groups, rows, n, k;
  };
  for (const auto [groups, rows, n, k] : {Case{1, 4, 4, 4}, Case{2, 4, 4, 4}, Case{1, 16, 16, 16},
                                          Case{4, 16, 16, 16}, Case{1, 128, 128, 128}, Case{2, 4, 4, 4}}) {
    const std::vector<int64_t> sizes(groups, rows);
    expect_gmm_like_reference(normal({groups * rows, k}, device, bf16), normal({groups, k, n}, device, bf16),
                              tensor(sizes), {});
    expect_right_on_random_data(sizes, k, n, device, bf16);
  }
}

DEVICE_TEST("gmm: ragged groups of several tiles") {
  for (const DType dtype : kFloats) {
    expect_right_on_random_data({0, 129, 1, 0, 300, 127, 0}, 200, 136, device, dtype);
    expect_right_on_random_data({65, 0, 131}, 67, 259, device, dtype);
  }
}

DEVICE_TEST("gmm: more tiles than the GPU holds at once [slow]") {
  expect_right_on_random_data(sizes_between(any_boundaries(9000, 70)), 392, 520, device, bf16);
  expect_right_on_random_data({2500, 1, 1400}, 1160, 264, device, f16);
}

DEVICE_TEST("gmm: any shapes, strides and dtypes") {
  for_each_seed(80, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t step = any_of(std::array{1, 8});
    const int64_t rows = any_between(0, 150);
    const int64_t groups = any_of(std::array{1, 2, 5, 32, 33, 70});
    const int64_t k = any_between(0, 80 / step) * step;
    const int64_t n = any_between(0, 80 / step) * step;
    const bool trans_b = any_bool();
    const Tensor a = any_layout(exact_in_tf32({rows, k}, device, dtype));
    const Tensor b = any_layout(exact_in_tf32({groups, trans_b ? n : k, trans_b ? k : n}, device, dtype));
    const Tensor sizes = any_index_form(tensor(sizes_between(any_boundaries(rows, groups))), device);
    expect_gmm_like_reference(a, b, sizes, any_layout(exact_in_tf32({rows, n}, device, dtype)),
                              {.trans_b = trans_b, .allow_tf32 = any_bool()});
  });
}

DEVICE_TEST("gmm: an empty group has a zero gradient") {
  for (const DType dtype : kFloats) {
    const Tensor a = leaf(floats({1, 2, 3, 4, 5, 6}, {3, 2}, device, dtype));
    const Tensor b = leaf(floats({1, 0, 0, 1, 7, 7, 7, 7, 2, 0, 0, 2}, {3, 2, 2}, device, dtype));
    const Tensor out = gmm(a, b, integers({2, 0, 1}, device));
    sum(out).backward();
    expect_values(out, {1, 2, 3, 4, 10, 12});
    expect_values(a.grad(), {1, 1, 1, 1, 2, 2});
    expect_values(b.grad(), {4, 4, 6, 6, 0, 0, 0, 0, 5, 5, 6, 6});
  }
}

DEVICE_TEST("gmm: no rows, and no groups") {
  for (const int64_t groups : {4, 0}) {
    const Tensor b = leaf(normal({groups, 8, 16}, device, bf16));
    const Tensor out =
        gmm(normal({0, 8}, device, bf16), b, zeros({groups}, {.dtype = i64, .device = device}));
    CHECK(out.shape() == Shape{0, 16});
    sum(out).backward();
    expect_exact(b.grad(), zeros({groups, 8, 16}));
  }
}

DEVICE_TEST("gmm: K of 1025, and views that start one element in") {
  expect_right_on_random_data({20, 13}, 1025, 24, device, bf16);
  const auto misaligned = [&](const Shape& shape, int64_t count) {
    return normal({count + 1}, device, bf16).slice(0, 1, count + 1).reshape(shape);
  };
  expect_gmm_like_reference(misaligned({32, 64}, 2048), misaligned({2, 64, 16}, 2048), tensor({9, 23}),
                            misaligned({32, 16}, 512));
}

DEVICE_TEST("gmm: one matrix expanded over all groups") {
  expect_gmm_like_reference(normal({40, 16}, device, f16), normal({16, 8}, device, f16).expand({3, 16, 8}),
                            tensor({10, 5, 25}), normal({40, 8}, device, f16));
}

DEVICE_TEST("gmm: an infinity or a NaN stays in its own group") {
  for (const DType dtype : kFloats) {
    for (const double poison : {kInf, kNan}) {
      const Tensor a = exact_in_tf32({30, 16}, device, dtype);
      const Tensor b = exact_in_tf32({4, 16, 8}, device, dtype);
      const Tensor dy = exact_in_tf32({30, 8}, device, dtype);
      a.slice(0, 7, 12).fill_(poison);
      dy.slice(0, 7, 12).fill_(poison);
      b.slice(0, 1, 3).fill_(poison);
      expect_gmm_like_reference(a, b, tensor({7, 5, 0, 18}), dy, {.allow_tf32 = true});
    }
  }
}

DEVICE_TEST("gmm: 70000 groups [slow]") {
  for (const int64_t n : {3, 8}) {
    expect_right_on_random_data(sizes_between(any_boundaries(70000, 70000)), 8, n, device, bf16);
  }
}

DEVICE_TEST("gmm: 16-bit sums are kept in f32") {
  const Tensor a = ones({4096, 8}, {.dtype = bf16, .device = device});
  Tensor b = leaf(ones({1, 8, 8}, {.dtype = bf16, .device = device}));
  b.set_grad_dtype(f32);
  with_each_kernel(device, [&] {
    b.clear_grad();
    sum(gmm(a.slice(0, 0, 4095), b, tensor({4095}))).backward();
    expect_same_bits(b.grad(), full({1, 8, 8}, 4095));
  });
}

DEVICE_TEST("gmm: a sum of four million terms does not drift [slow]") {
  constexpr int64_t kRows = (1 << 22) + 5;
  const Tensor a = rand({kRows, 8}, {.dtype = f16, .device = device});
  const Tensor dy = rand({kRows, 8}, {.dtype = f16, .device = device});
  Tensor b = leaf(normal({1, 8, 8}, device, f16));
  b.set_grad_dtype(f32);
  const Tensor expected = reference::gmm_backward(dy, a, b, tensor({kRows})).db;
  with_each_kernel(device, [&] {
    b.clear_grad();
    gmm(a, b, tensor({kRows})).backward(dy);
    CHECK(error_ratio(b.grad(), expected) < 1e-4);
  });
}

DEVICE_TEST("gmm: K long enough for accumulator promotion") {
  constexpr int64_t kDeep = 33000;
  for (const DType dtype : {f16, f32}) {
    const auto whole = [&](const Shape& shape) { return whole_numbers(shape, device, dtype); };
    for (const auto& [rows, k] : {std::pair<int64_t, int64_t>{5, kDeep}, {kDeep, 8}}) {
      expect_gmm_like_reference(whole({rows, k}), whole({2, k, 8}), tensor({rows - 2, int64_t{2}}),
                                whole({rows, 8}), {.allow_tf32 = true});
    }
  }
}

DEVICE_TEST("gmm: f32 keeps the bits that TF32 drops") {
  const Tensor a = full({64, 64}, 1 + 0x1p-16, {.device = device});
  expect_exact(gmm(a, ones({1, 64, 64}, {.device = device}), tensor({64})), full({64, 64}, 64 + 0x1p-10));
}

GPU_TEST("gmm: TF32 rounds to the nearest, so that errors have no bias") {
  for (const auto& [value, rounded] : {std::pair{1 + 0x3p-12, 1 + 0x1p-10}, std::pair{1 + 0x1p-12, 1.0}}) {
    const Tensor values = full({64, 64}, value, {.device = device});
    with_each_kernel(device, [&] {
      const Tensor a = leaf(values);
      const Tensor b = leaf(values.unsqueeze(0));
      const Tensor sizes = tensor({64});
      const Tensor out = gmm(a, b, sizes, {.allow_tf32 = true});
      out.backward(values);
      const double factor = gmm_kernel_name(a, b, sizes) == "plain" ? value : rounded;
      for (const Tensor& product : {out, a.grad(), b.grad().select(0, 0)}) {
        expect_rounded(product, full({64, 64}, 64 * factor * factor, {.dtype = f64}));
      }
    });
  }
}

DEVICE_TEST("gmm: saves only what the needed gradient reads") {
  const Tensor a = normal({5, 3}, device);
  const Tensor b = leaf(normal({2, 3, 4}, device));
  const Tensor sizes = tensor({2, 3});
  const Tensor expected = reference::gmm_backward(ones({5, 4}), a, b, sizes).db;
  const Tensor loss = sum(gmm(a, b, sizes));
  b.detach().zero_();
  loss.backward();
  expect_rounded(b.grad(), expected);
  CHECK_FALSE(a.grad().defined());
}

DEVICE_TEST("gmm: two runs give the same bits") {
  for (const DType dtype : {bf16, f32}) {
    const auto run = [&] {
      manual_seed(1);
      const Tensor a = leaf(normal({700, 96}, device, dtype));
      const Tensor b = leaf(normal({5, 96, 160}, device, dtype));
      const Tensor out = gmm(a, b, integers(sizes_between(any_boundaries(700, 5)), device));
      out.backward(normal(out.shape(), device, dtype));
      return cat({out.reshape({-1}), a.grad().reshape({-1}), b.grad().reshape({-1})}, 0);
    };
    expect_same_bits(run(), run());
  }
}

DEVICE_TEST("gmm: bad sizes are refused, and the next call works") {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  for (const DType dtype : {bf16, f32}) {
    const Tensor a = leaf(ones({4, 8}, {.dtype = dtype, .device = device}));
    const Tensor b = leaf(ones({2, 8, 8}, {.dtype = dtype, .device = device}));
    const Tensor dy = ones_like(a);
    const auto multiply = [&](const std::vector<int64_t>& sizes) {
      return gmm(a, b, integers(sizes, device), {.allow_tf32 = true});
    };
    EXPECT_ERROR(gmm(a, b, tensor({1, 2})),
                 "gmm: batch_sizes must add up to the 4 rows of a, but add up to 3");
    with_each_kernel(device, [&] {
      const auto expect_refused = [&](const std::vector<int64_t>& sizes, std::string_view problem) {
        Tensor out;
        EXPECT_FAULT(out = multiply(sizes), problem);
        // A GPU tells only afterwards, so backward can meet the same sizes.
        if (out.defined()) EXPECT_FAULT(out.backward(dy), problem);
      };
      expect_refused({1, 2}, "gmm: batch_sizes must add up to the 4 rows of a");
      expect_refused({0, 0}, "but add up to 0");
      expect_refused({3, 2}, "but add up to 5");
      expect_refused({70000, 70000}, "but add up to 140000");
      expect_refused({5, -1}, "must not be negative, but batch_sizes[1] is -1");
      expect_refused({kHuge, kHuge}, "gmm: batch_sizes must add up");
      expect_exact(multiply({3, 1}), full({4, 8}, 8));
    });
  }
}

DEVICE_TEST("gmm: bad arguments are refused") {
  const Tensor a = normal({4, 3}, device);
  const Tensor b = normal({2, 3, 5}, device);
  const Tensor sizes = tensor({2, 2});
  EXPECT_ERROR(gmm(a, b, tensor({1, 1, 2})),
               "gmm: b has 2 groups but batch_sizes has 3 entries (b: f32[2,3,5] ");
  EXPECT_ERROR(gmm(a, b, sizes, {.trans_b = true}), "gmm: a must be [M, K] and b [G, N, K] with one K");
  EXPECT_ERROR(gmm(a, b.select(0, 0), sizes), "gmm: b must be [G, K, N], but is f32[3,5]");
  EXPECT_ERROR(gmm(a, b.to(f64), sizes), "gmm: a and b must have one dtype");
  EXPECT_ERROR(gmm(a.to(i32), b.to(i32), sizes), "gmm: a must be f16, bf16, f32 or f64, but is i32[4,3]");
  EXPECT_ERROR(gmm(a, b, sizes.to(f32)), "gmm: batch_sizes must be i32 or i64, but is f32[2]");
  EXPECT_ERROR(gmm(a, b, {}), "gmm: batch_sizes must hold a tensor, but is undefined");
  constexpr int64_t kLong = int64_t{1} << 40;
  EXPECT_ERROR(gmm(normal({kLong, 0}, device), normal({1, 0, kLong}, device), tensor({kLong})),
               "gmm: the size of shape [1099511627776,1099511627776] overflows");
}

}  // namespace
}  // namespace backreel::testing
