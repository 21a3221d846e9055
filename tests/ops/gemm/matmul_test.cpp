#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// For operands of two or more axes.
Tensor by_definition(const Tensor& a, const Tensor& b) {
  return sum(a.to(f64).unsqueeze(-1) * b.to(f64).unsqueeze(-3), -2);
}

Tensor product(const Tensors& in) { return matmul(in[0], in[1]); }

DEVICE_TEST("matmul: any shapes, strides and float types") {
  for_each_seed(80, [&] {
    const DType dtype = any_of(kFloats);
    const Shape sizes = any_shape(3, 3, 0, any_bool() ? 3 : 40);
    const auto operand = [&](int64_t rows, int64_t columns) {
      Shape shape = any_of(std::array{Shape{}, Shape{3}, Shape{1}, Shape{2, 1}});
      shape.push_back(rows);
      shape.push_back(columns);
      return any_layout(normal(shape, device, dtype));
    };
    const Tensor a = operand(sizes[0], sizes[1]);
    const Tensor b = operand(sizes[1], sizes[2]);
    expect_rounded(matmul(a, b), by_definition(a, b));
    expect_like_cpu(product, {a, b});
  });
}

DEVICE_TEST("matmul: large enough for threads and tensor cores") {
  for (const DType dtype : kFloats) {
    const Tensor a = normal({300, 520}, device, dtype);
    const Tensor b = normal({520, 264}, device, dtype);
    expect_rounded(matmul(a, b), reference::gmm(a, b.unsqueeze(0), tensor({300})));
    expect_same_bits(matmul(a, b), matmul(a, b));
  }
}

GPU_TEST("matmul: a result large enough for the Hopper kernel is exact, in each layout") {
  for (const DType dtype : {bf16, f16}) {
    for (const int64_t n : {8200, 8203}) {
      // Integers, whose sums f32 holds exactly.
      const Tensor a = randint(-4, 5, {6001, 272}, {.device = device}).to(dtype).slice(1, 8);
      const Tensor b = randint(-4, 5, {n, 264}, {.device = device}).to(dtype).transpose(0, 1);
      const Tensor expected = matmul(a.to(f32), b.to(f32)).to(dtype);
      for (const Tensor& right : {b, b.contiguous()}) {
        CHECK(sum(matmul(a, right) != expected).item<int64_t>() == 0);
      }
    }
  }
}

DEVICE_TEST("matmul: vectors") {
  const Tensor matrix = floats({1, 2, 3, 4}, {2, 2}, device);
  const Tensor vector = floats({1, 10}, {2}, device);
  expect_exact(matmul(matrix, vector), tensor({21.0, 43.0}));
  expect_exact(matmul(vector, matrix), tensor({31.0, 42.0}));
  expect_exact(matmul(vector, vector), scalar(101));
}

DEVICE_TEST("matmul: gradients") {
  expect_right_gradients(product, {normal({2, 1, 3, 4}, device), normal({3, 4, 2}, device)});
  expect_right_gradients(product, {normal({2, 3, 4}, device), normal({4}, device)});
}

DEVICE_TEST("matmul: f32 keeps the bits that TF32 drops") {
  const Tensor a = full({64, 64}, 1 + 0x1p-16, {.device = device});
  expect_exact(matmul(a, ones_like(a)), full({64, 64}, 64 + 0x1p-10));
}

CPU_TEST("matmul: bad arguments are refused") {
  EXPECT_ERROR(matmul(ones({2, 3}), ones({2, 3})),
               "matmul: a must be [..., m, k] and b [..., k, n], but they are f32[2,3]");
  EXPECT_ERROR(matmul(scalar(1), ones({1})), "matmul: a must be");
  EXPECT_ERROR(matmul(ones({2, 1, 1}), ones({3, 1, 1})), "matmul: shapes must broadcast");
  EXPECT_ERROR(matmul(ones({1}), ones({1}).to(f64)), "matmul: a and b must have one dtype");
}

DEVICE_TEST("matmul: a broadcast operand is not repeated in memory, forward or backward") {
  const std::vector<std::pair<Shape, Shape>> cases{{{64, 64}, {100, 64, 1}},
                                                   {{2, 50, 1, 32}, {2, 1, 32, 128}},
                                                   {{50, 2, 1, 32}, {2, 32, 128}},
                                                   {{20, 1, 3, 2, 256}, {20, 3, 256, 1}}};
  for (const auto& [left, right] : cases) {
    const Tensor a = leaf(normal(left, device, f64));
    const Tensor b = leaf(normal(right, device, f64));
    const size_t before = memory_stats(device).live_bytes;
    reset_peak_memory(device);
    const Tensor product = matmul(a, b);
    sum(product).backward();
    // A GPU's peak has cuBLAS's workspace.
    const auto bytes = static_cast<size_t>(8 * (a.numel() + b.numel() + product.numel()));
    if (device.is_cpu()) CHECK(memory_stats(device).peak_bytes - before < 4 * bytes);
    CHECK(product.is_contiguous());
    expect_like_unfused([](const Tensors& in) { return matmul(in[0], in[1]); },
                        [](const Tensors& in) { return sum(in[0].unsqueeze(-1) * in[1].unsqueeze(-3), -2); },
                        {any_layout(a.detach()), any_layout(b.detach())});
  }
}

}  // namespace
}  // namespace backreel::testing
