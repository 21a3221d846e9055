#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// One subtraction is rounded once, so every result is compared exactly. Going through f64 changes nothing:
// it holds more than twice the digits of f32, as f32 does of the 16-bit types.
void expect_shift_like_reference(const Tensor& values, const Tensor& cu_seqlens = {}) {
  const Tensor dy = normal(values.shape(), values.device(), values.dtype());
  const Tensor expected_y = reference::token_shift(values, {.cu_seqlens = cu_seqlens}).y.to(values.dtype());
  const Tensor expected_dx = reference::token_shift_backward(dy, {}, cu_seqlens).dx.to(values.dtype());
  with_each_kernel(values.device(), [&] {
    const Tensor x = leaf(values);
    const Tensor y = token_shift(x, cu_seqlens);
    y.backward(dy);
    expect_exact(y, expected_y);
    expect_exact(x.grad(), expected_dx);
  });
}

// Sends each output its own gradient, in one pass.
void backward_from_both(const Shifted& shifted, const Tensor& dy, const Tensor& dcache) {
  record("seed", {shifted.y, shifted.cache}, scalar(0), [&](const Tensor&) {
    return Tensors{dy, dcache};
  }).backward();
}

void expect_cached_shift_like_reference(const Tensor& values, const Tensor& old_cache,
                                        const Tensor& cu_seqlens) {
  const Shifted expected = reference::token_shift(values, {.cu_seqlens = cu_seqlens, .cache = old_cache});
  const Tensor dy = any_layout(normal(values.shape(), values.device(), values.dtype()));
  const Tensor dcache = any_layout(normal(expected.cache.shape(), values.device(), values.dtype()));
  const reference::ShiftGrads grads = reference::token_shift_backward(dy, dcache, cu_seqlens);
  with_each_kernel(values.device(), [&] {
    const Tensor x = leaf(values);
    const Tensor cache = leaf(old_cache);
    const Shifted shifted = token_shift_cached(x, {.cu_seqlens = cu_seqlens, .cache = cache});
    backward_from_both(shifted, dy, dcache);
    expect_exact(shifted.y, expected.y);
    expect_exact(shifted.cache, expected.cache);
    expect_exact(x.grad(), grads.dx);
    expect_exact(cache.grad(), grads.dcache.reshape(cache.shape()));
  });
}

void expect_halves_like_whole(const Shape& shape, Device device) {
  const Tensor dy = normal(shape, device);
  const Tensor whole = leaf(normal(shape, device));
  const Tensor expected = token_shift(whole);
  expected.backward(dy);

  const Tensor x = leaf(whole);
  const Shifted first = token_shift_cached(x.slice(1, 0, shape[1] / 2));
  const Shifted second = token_shift_cached(x.slice(1, shape[1] / 2, shape[1]), {.cache = first.cache});
  const Tensor y = cat({first.y, second.y}, 1);
  y.backward(dy);
  expect_exact(y, expected);
  expect_exact(x.grad(), whole.grad());
}

DEVICE_TEST("token_shift: the grid [slow]") {
  for (const int64_t tokens : {512, 4100, 8192}) {
    for (const int64_t width : {2560, 4096}) {
      INFO("T ", tokens, ", D ", width);
      if (device.is_cpu() && tokens * width > int64_t{4100} * 2560) continue;
      expect_shift_like_reference(normal({4, tokens, width}, device));
    }
  }
}

DEVICE_TEST("token_shift: the grid of packed sequences") {
  using Boundaries = std::vector<int64_t>;
  for (const Boundaries& boundaries :
       {Boundaries{0, 4, 7, 40, 128}, Boundaries{0, 10, 20, 64}, Boundaries{0, 32}, Boundaries{0, 1, 3, 4}}) {
    for (const int64_t width : {2560, 4096}) {
      const Tensor x = normal({1, boundaries.back(), width}, device);
      const Tensor cu_seqlens = integers(boundaries, device);
      expect_shift_like_reference(x, cu_seqlens);
      expect_cached_shift_like_reference(x, normal({std::ssize(boundaries) - 1, width}, device), cu_seqlens);
    }
  }
}

DEVICE_TEST("token_shift: two halves equal the whole") { expect_halves_like_whole({2, 512, 1024}, device); }

DEVICE_TEST("token_shift: two long halves equal the whole [slow]") {
  expect_halves_like_whole({1, 8192, 1024}, device);
}

DEVICE_TEST("token_shift: any shapes, strides and dtypes") {
  for_each_seed(120, [&] {
    const DType dtype = any_of(kFloats);
    const bool packed = any_bool();
    const int64_t sequences =
        packed ? any_of(std::array{1, 2, 7, 31, 32, 33, 64, 300, 1100}) : any_between(0, 5);
    const int64_t tokens = any_between(0, packed ? 200 : 20);
    const int64_t width = any_of(std::array{0, 1, 3, 8, 24, 33, 264});
    const Tensor x = any_layout(normal({packed ? 1 : sequences, tokens, width}, device, dtype));
    const Tensor cu_seqlens =
        packed ? any_index_form(tensor(any_boundaries(tokens, sequences)), device) : Tensor{};
    const Shape cache_shape = any_bool() ? Shape{sequences, width} : Shape{sequences, 1, width};
    expect_shift_like_reference(x, cu_seqlens);
    expect_cached_shift_like_reference(x, any_layout(normal(cache_shape, device, dtype)), cu_seqlens);
  });
}

DEVICE_TEST("token_shift: 70000 sequences [slow]") {
  const Tensor cache = normal({70000, 8}, device, bf16);
  expect_cached_shift_like_reference(normal({70000, 2, 8}, device, bf16), cache, {});
  expect_cached_shift_like_reference(normal({1, 150000, 8}, device, bf16), cache,
                                     integers(any_boundaries(150000, 70000), device));
}

DEVICE_TEST("token_shift: gradients flow through both caches") {
  const Tensor x = leaf(floats({1, 2, 4}, {1, 3, 1}, device));
  const Tensor cache = leaf(floats({10, 20}, {2, 1}, device));
  const Shifted shifted = token_shift_cached(x, {.cu_seqlens = integers({0, 2, 3}, device), .cache = cache});
  backward_from_both(shifted, floats({1, 2, 3}, {1, 3, 1}, device), floats({100, 200}, {2, 1}, device));
  expect_values(shifted.y, {9, -1, 16});
  expect_values(shifted.cache, {2, 4});
  expect_values(x.grad(), {1, 98, 197});
  expect_values(cache.grad(), {1, 3});
}

DEVICE_TEST("token_shift: decodes one token at a time") {
  const Tensor x = floats({5, 7}, {2, 1, 1}, device);
  const Shifted first = token_shift_cached(x);
  x.detach().zero_();  // The cache is a copy.
  expect_values(first.y, {-5, -7});
  expect_values(token_shift_cached(floats({1, 2}, {2, 1, 1}, device), {.cache = first.cache}).y, {4, 5});
}

DEVICE_TEST("token_shift: a batch of single tokens") {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {5, 136}) {
      const Tensor x = normal({67, 1, width}, device, dtype);
      expect_shift_like_reference(x);
      expect_cached_shift_like_reference(x, normal({67, width}, device, dtype), {});
    }
  }
}

DEVICE_TEST("token_shift: only the cache is tracked") {
  for (const int64_t tokens : {1, 9}) {
    const Tensor cache = leaf(normal({3, 8}, device));
    const Tensor dy = normal({3, tokens, 8}, device);
    token_shift_cached(normal(dy.shape(), device), {.cache = cache}).y.backward(dy);
    expect_exact(cache.grad(), dy.select(1, 0));
  }
}

DEVICE_TEST("token_shift: an empty sequence passes its cache through") {
  const Shifted shifted = token_shift_cached(
      floats({3}, {1, 1, 1}, device),
      {.cu_seqlens = integers({0, 0, 1}, device), .cache = floats({8, 9}, {2, 1}, device)});
  expect_values(shifted.y, {6});
  expect_values(shifted.cache, {8, 3});
}

DEVICE_TEST("token_shift: NaN does not cross a boundary") {
  const Tensor x = floats({1, kNan, 2, 5}, {1, 4, 1}, device).expand({1, 4, 8});
  expect_values(token_shift(x, integers({0, 2, 4}, device)).select(2, 7), {-1, kNan, -2, -3});
}

DEVICE_TEST("token_shift: a detached cache cuts the gradient") {
  const Tensor x = leaf(floats({1, 2}, {1, 2, 1}, device));
  const Shifted first = token_shift_cached(x.slice(1, 0, 1));
  sum(token_shift_cached(x.slice(1, 1, 2), {.cache = first.cache.detach()}).y).backward();
  expect_values(x.grad(), {0, -1});
}

DEVICE_TEST("token_shift: bad boundaries are refused, and the next call works") {
  const Tensor x = ones({1, 4, 8}, {.device = device});
  const auto shift = [&](const std::vector<int64_t>& boundaries) {
    return token_shift_cached(x, {.cu_seqlens = integers(boundaries, device)});
  };
  EXPECT_ERROR(token_shift(x, tensor({1, 4})), "token_shift: cu_seqlens must start at 0, but starts at 1");
  with_each_kernel(device, [&] {
    EXPECT_FAULT(shift({1, 4}), "token_shift: cu_seqlens must start at 0, but starts at 1");
    EXPECT_FAULT(shift({-1000000, 4}), "must start at 0, but starts at -1000000");
    EXPECT_FAULT(shift({0, 3, 2, 4}),
                 "token_shift: cu_seqlens must not decrease, but cu_seqlens[2] is 2 after 3");
    EXPECT_FAULT(shift({0, 1000000, 4}), "must not decrease");
    EXPECT_FAULT(shift({0, 3}), "token_shift: cu_seqlens must end at the 4 tokens, but ends at 3");
    EXPECT_FAULT(shift({0, 2, 1000000}), "but ends at 1000000");
    expect_values(shift({0, 2, 4}).y.select(2, 0), {-1, 0, -1, 0});
  });
}

DEVICE_TEST("token_shift: bad arguments are refused") {
  const Tensor x = normal({2, 4, 3}, device);
  EXPECT_ERROR(token_shift(x, tensor({0, 4})),
               "token_shift: with cu_seqlens B must be 1, but x is f32[2,4,3]");
  EXPECT_ERROR(token_shift(x.slice(0, 0, 1), tensor({0})),
               "token_shift: cu_seqlens must be 1-D and run from 0");
  EXPECT_ERROR(token_shift(x.select(0, 0)), "token_shift: x must be [B, T, D], but is f32[4,3]");
  EXPECT_ERROR(token_shift({}), "token_shift: x must hold a tensor");
  EXPECT_ERROR(token_shift_cached(x, {.cache = normal({1, 3}, device)}),
               "token_shift: cache must be [2,3] or [2,1,3], a row for each sequence, but is f32[1,3]");
  EXPECT_ERROR(token_shift_cached(x, {.cache = normal({2, 3}, device, f16)}),
               "token_shift: x and cache must have one dtype");
}

}  // namespace
}  // namespace backreel::testing
