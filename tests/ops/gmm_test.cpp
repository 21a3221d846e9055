#include "testing.h"

namespace backreel::testing {
namespace {

// Forward and both gradients. An undefined `dy` stands for the backward of the sum.
void expect_gmm_like_reference(const Tensor& a_values, const Tensor& b_values, const Tensor& sizes,
                               const Tensor& dy, const GmmOptions& options = {}) {
  const Tensor expected = reference::gmm(a_values, b_values, sizes, options);
  const reference::GmmGrads grads =
      reference::gmm_backward(dy.defined() ? dy : ones_like(expected), a_values, b_values, sizes, options);
  with_each_kernel(a_values.device(), [&] {
    const Tensor a = leaf(a_values);
    const Tensor b = leaf(b_values);
    const Tensor out = gmm(a, b, sizes, options);
    dy.defined() ? out.backward(dy) : sum(out).backward();
    CHECK(out.dtype() == a.dtype());
    expect_rounded(out, expected);
    expect_rounded(a.grad(), grads.da);
    expect_rounded(b.grad(), grads.db);
  });
}

void expect_right_on_random_data(const std::vector<int64_t>& sizes, int64_t k, int64_t n, Device device,
                                 DType dtype) {
  const auto rows = sum(tensor(sizes)).item<int64_t>();
  const Tensor a = normal({rows, k}, device, dtype);
  const Tensor dy = normal({rows, n}, device, dtype);
  for (const bool trans_b : {false, true}) {
    INFO(dtype, ", ", rows, " rows, K ", k, ", N ", n, ", trans_b ", trans_b);
    const Tensor b = normal({std::ssize(sizes), trans_b ? n : k, trans_b ? k : n}, device, dtype);
    expect_gmm_like_reference(a, b, integers(sizes, device), dy, {.trans_b = trans_b});
  }
}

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
    const Tensor a = any_layout(normal({rows, k}, device, dtype));
    const Tensor b = any_layout(normal({groups, trans_b ? n : k, trans_b ? k : n}, device, dtype));
    const Tensor sizes = any_index_form(tensor(sizes_between(any_boundaries(rows, groups))), device);
    expect_gmm_like_reference(a, b, sizes, any_layout(normal({rows, n}, device, dtype)),
                              {.trans_b = trans_b});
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

DEVICE_TEST("gmm: an infinity stays in its own group") {
  for (const DType dtype : kFloats) {
    const Tensor a = normal({30, 16}, device, dtype);
    const Tensor dy = normal({30, 8}, device, dtype);
    a.slice(0, 7, 12).fill_(kInf);
    dy.slice(0, 7, 12).fill_(kInf);
    expect_gmm_like_reference(a, normal({3, 16, 8}, device, dtype), tensor({7, 5, 18}), dy);
  }
}

DEVICE_TEST("gmm: 70000 groups [slow]") {
  expect_right_on_random_data(sizes_between(any_boundaries(70000, 70000)), 8, 3, device, bf16);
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

DEVICE_TEST("gmm: a sum of more than one run") { expect_right_on_random_data({3, 2}, 33000, 8, device, f16); }

DEVICE_TEST("gmm: f32 keeps the bits that TF32 drops") {
  const Tensor a = full({64, 64}, 1 + 0x1p-16, {.device = device});
  expect_exact(gmm(a, ones({1, 64, 64}, {.device = device}), tensor({64})), full({64, 64}, 64 + 0x1p-10));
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
    const Tensor a = ones({4, 8}, {.dtype = dtype, .device = device});
    const Tensor b = ones({2, 8, 1}, {.dtype = dtype, .device = device});
    EXPECT_ERROR(gmm(a, b, tensor({1, 2})),
                 "gmm: batch_sizes must add up to the 4 rows of a, but add up to 3");
    EXPECT_FAULT(gmm(a, b, integers({1, 2}, device)), "gmm: batch_sizes must add up to the 4 rows of a");
    EXPECT_FAULT(gmm(a, b, integers({3, 2}, device)), "but add up to 5");
    EXPECT_FAULT(gmm(a, b, integers({5, -1}, device)), "must not be negative, but batch_sizes[1] is -1");
    EXPECT_FAULT(gmm(a, b, integers({kHuge, kHuge}, device)), "gmm: batch_sizes must add up");
    expect_values(gmm(a, b, integers({3, 1}, device)), {8, 8, 8, 8});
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
