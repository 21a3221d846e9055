#include <bit>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("token_mix: equals its unfused form") {
  for_each_seed(60, [&] {
    const bool packed = any_bool();
    const Shape shape{packed ? 1 : any_between(0, 3), any_between(0, 30),
                      any_of(std::array{1, 7, 64, 1024, 1032, 8200})};
    const DType dtype = any_of(kFloats);
    INFO(shape, " in ", dtype, packed ? ", packed" : "");
    const Tensor boundaries =
        packed ? any_index_form(tensor(any_boundaries(shape[1], any_between(1, 40))), device) : Tensor{};
    expect_like_unfused(
        [&](const Tensors& in) { return token_mix(in[0], in[1], boundaries); },
        [&](const Tensors& in) { return in[0] + in[1] * token_shift(in[0], boundaries); },
        {any_layout(normal(shape, device, dtype)), any_layout(normal({shape[2]}, device, dtype))});
  });
}

DEVICE_TEST("token_mix: values, and each gradient by itself") {
  const Tensor x = floats({1, 2, 4}, {1, 3, 1}, device);
  const Tensor mu = floats({0.25}, {1}, device);
  expect_values(token_mix(x, mu), {0.75, 1.75, 3.5});
  expect_values(token_mix(x, mu, tensor({0, 2, 3})), {0.75, 1.75, 3});
  const auto mixed = [](const Tensors& in) { return token_mix(in[0], in[1]); };
  expect_right_gradients(mixed, {leaf(x), mu});
  expect_right_gradients(mixed, {x, leaf(mu)});
}

DEVICE_TEST("token_mix: bad arguments are refused") {
  const Tensor x = normal({1, 2, 4}, device);
  const Tensor mu = normal({4}, device);
  EXPECT_ERROR(token_mix(x, normal({2}, device)), "token_mix: mu must be [4] for x f32[1,2,4]");
  EXPECT_ERROR(token_mix(x.select(0, 0), mu), "token_mix: x must be [B, T, D]");
  EXPECT_FAULT(token_mix(x, mu, integers({0, 1, 1, 1, 9}, device)),
               "token_mix: cu_seqlens must end at the 2 tokens");
  EXPECT_FAULT(token_mix(x, mu, integers({0, -7, 2}, device)), "token_mix: cu_seqlens must not decrease");
}

DEVICE_TEST("addmm: equals its unfused form") {
  for_each_seed(40, [&] {
    constexpr std::array<int64_t, 5> kSizes{0, 1, 5, 16, 72};
    const Shape shape{any_between(1, 2), any_of(kSizes), any_of(kSizes)};
    const int64_t k = any_of(kSizes);
    const DType dtype = any_of(kFloats);
    INFO(shape, " over ", k, " in ", dtype);
    const auto input = [&](const Shape& sizes) { return any_layout(normal(sizes, device, dtype)); };
    // Some of cuBLAS's kernels round the product before they add, so it must be exact in 16 bits.
    const auto factor = [&](const Shape& sizes) {
      return any_layout(randint(-2, 3, sizes).to(dtype).to(device));
    };
    const Tensors inputs{input(any_bool() ? shape : Shape{shape[2]}), factor({shape[0], shape[1], k}),
                         factor({k, shape[2]})};
    with_each_kernel(device, [&] {
      expect_like_unfused([](const Tensors& in) { return addmm(in[0], in[1], in[2]); },
                          [](const Tensors& in) { return in[0] + matmul(in[1], in[2]); }, inputs);
    });
  });
}

DEVICE_TEST("matmul and addmm: add to the accumulated gradients, and leave the addend and dy alone") {
  const Tensor x = normal({6, 6}, device);
  const auto twice = [](const Tensors& in) { return addmm(in[0], matmul(in[0], in[1]), in[1]) * in[0]; };
  with_each_kernel(device, [&] { expect_right_gradients(twice, {x, normal({6, 6}, device)}); });

  const Tensor w = leaf(x.clone());
  const Tensor dy = ones_like(x);
  (matmul(w, w) + w).backward(dy);
  addmm(w, w, w).backward(dy);
  expect_same_bits(w, x);
  expect_same_bits(dy, ones_like(x));
  expect_rounded(w.grad(), 2 * (sum(x, 1) + sum(x, 0).unsqueeze(1) + 1));
}

DEVICE_TEST("multiply: adds to the accumulated gradients, and leaves the factors and dy alone") {
  const auto chain = [](const Tensors& in) {
    return ((in[0] * in[0] + in[0]) * in[1] + in[1]) * in[1] * in[0];
  };
  for (const int64_t width : {5, 8}) {
    for (const Shape& shape : {Shape{3, width}, Shape{width}}) {
      expect_right_gradients(chain, {normal({3, width}, device), normal(shape, device)});
    }
  }

  for (const DType dtype : kFloats) {
    for (const int64_t copies : {1, 8, 1 << 20}) {
      const auto repeated = [&](const std::vector<double>& values) {
        return floats(values, {3}, device, dtype).expand({copies, 3}).contiguous();
      };
      const Tensor x = leaf(repeated({1, 2, -3}));
      const Tensor w = leaf(repeated({2, -1, 4}));
      const Tensor dy = repeated({1, 2, 3});
      (x * w * w + x * x + w).backward(dy);
      expect_same_bits(x.grad(), repeated({6, 10, 30}));
      expect_same_bits(w.grad(), repeated({5, -6, -69}));
      expect_same_bits(cat({x, w, dy}, 0),
                       cat({repeated({1, 2, -3}), repeated({2, -1, 4}), repeated({1, 2, 3})}, 0));
    }
  }
}

CPU_TEST("addmm: bad arguments are refused") {
  EXPECT_ERROR(addmm(ones({3}), ones({2, 3}), ones({3, 4})),
               "addmm: the addend must broadcast to the product, which is [2,4], but is f32[3]");
  EXPECT_ERROR(addmm(ones({4}), ones({2, 3}), ones({2, 4})), "addmm: a must be [..., m, k] and b [k, n]");
  EXPECT_ERROR(addmm(ones({4}).to(f64), ones({2, 3}), ones({3, 4})), "a and the addend must have one dtype");
}

DEVICE_TEST("squared_relu: equals its unfused form") {
  for (const DType dtype : kFloats) {
    const Tensor x = any_layout(normal({33, 17}, device, dtype));
    expect_same_bits(squared_relu(x), square(relu(x)));
    expect_like_unfused([](const Tensors& in) { return squared_relu(in[0]); },
                        [](const Tensors& in) { return square(relu(in[0])); }, {x});

    const Tensor edges = leaf(floats({0, -kInf, 0x1p-13, kInf, kNan}, {5}, device, dtype));
    squared_relu(edges).backward(floats({kInf, kInf, 1, 1, 1}, {5}, device, dtype));
    expect_values(edges.grad(), {0, 0, 0x1p-12, kInf, kNan});
  }
}

// The output and both gradients have the bits that the separate op gives.
void expect_like_separate_activation(const Tensor& a_values, const Tensor& b_values, const Tensor& sizes,
                                     const Tensor& dy) {
  using Pair = std::pair<Activation, Tensor (*)(const Tensor&)>;
  for (const Pair& pair : {Pair{Activation::relu, relu}, Pair{Activation::squared_relu, squared_relu}}) {
    const Activation activation = pair.first;
    with_each_kernel(a_values.device(), [&] {
      const Tensor a = leaf(a_values);
      const Tensor b = leaf(b_values);
      const Tensor expected = pair.second(gmm(a, b, sizes));
      expected.backward(dy);

      const Tensor fused_a = leaf(a_values);
      const Tensor fused_b = leaf(b_values);
      const Tensor out = gmm(fused_a, fused_b, sizes, {.activation = activation});
      out.backward(dy);
      expect_same_bits(out, expected);
      expect_same_bits(gmm(a_values, b_values, sizes, {.activation = activation}), expected);
      expect_same_bits(fused_a.grad(), a.grad());
      expect_same_bits(fused_b.grad(), b.grad());
    });
  }
}

DEVICE_TEST("gmm: an activation equals the separate op") {
  for_each_seed(24, [&] {
    const DType dtype = any_bool() ? bf16 : any_of(kFloats);
    const std::vector<int64_t> sizes{any_between(0, 300), 0, any_between(0, 20)};
    const int64_t rows = sizes[0] + sizes[2];
    const int64_t k = any_of(std::array{5, 8, 72});
    const int64_t n = any_of(std::array{8, 136, 264});
    INFO(rows, " rows, K ", k, ", N ", n, " in ", dtype);
    expect_like_separate_activation(normal({rows, k}, device, dtype), normal({3, k, n}, device, dtype),
                                    integers(sizes, device), any_layout(normal({rows, n}, device, dtype)));
  });
}

DEVICE_TEST("gmm: an activation treats every bf16 value as the separate op does") {
  std::vector<float> values(1U << 16U);
  for (uint32_t bits = 0; bits < values.size(); ++bits) values[bits] = std::bit_cast<float>(bits << 16U);
  const Tensor column = tensor(values).to(bf16).to(device).reshape({-1, 1});
  const Tensor a = cat({column, zeros_like(column).expand({column.size(0), 7})}, 1);
  const Tensor b = ones({1, 8, 8}, {.dtype = bf16, .device = device});
  expect_like_separate_activation(a, b, tensor({a.size(0)}), ones_like(a));
}

}  // namespace
}  // namespace backreel::testing
