#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Tensor all_of(Tensors y, const Tensor& cache) {
  y.push_back(cache);
  for (Tensor& part : y) part = part.reshape({part.numel()});
  return cat(y);
}

Tensors unfused_mixes(const Tensor& x, const Tensor& mu, const Tensor& shift) {
  Tensors y;
  for (const Tensor& row : unbind(mu)) y.push_back(x + row * shift);
  return y;
}

DEVICE_TEST("token_mixes: values, and each gradient by itself") {
  const Tensor x = floats({1, 2, 4}, {1, 3, 1}, device);
  const Tensor mu = floats({0.25, 1}, {2, 1}, device);
  const Tensor cache = floats({5, 7, 8}, {3, 1}, device);
  const auto mixed = [](const Tensors& in) {
    const Mixes mixes = token_mixes(in[0], in[1], {.cu_seqlens = tensor({0, 2, 2, 3}), .cache = in[2]});
    return all_of(mixes.y, mixes.cache);
  };
  expect_values(mixed({x, mu, cache}), {2, 1.75, 5, 5, 1, 8, 2, 7, 4});
  expect_right_gradients(mixed, {leaf(x), mu, cache});
  expect_right_gradients(mixed, {x, leaf(mu), cache});
  expect_right_gradients(mixed, {x, mu, leaf(cache)});
}

DEVICE_TEST("token_mixes: equals its unfused form, whichever results are used") {
  for_each_seed(80, [&] {
    const bool packed = any_bool();
    const Shape shape{packed ? 1 : any_between(0, 3), any_between(0, 30),
                      any_of(std::array{0, 1, 7, 64, 768, 1032, 2051})};
    const DType dtype = any_of(kFloats);
    // A gradient that takes more than one kernel is rounded more than once.
    const bool is_wide = element_size(dtype) > 2;
    const int64_t count = any_between(1, is_wide ? 13 : 6);
    const int64_t first_used = any_bool() ? 0 : any_between(0, count - 1);
    const int64_t sequences = packed ? any_between(1, 40) : shape[0];
    INFO(count, " mixes of ", shape, " in ", dtype, packed ? ", packed" : "");
    const Tensor boundaries =
        packed ? any_index_form(tensor(any_boundaries(shape[1], sequences)), device) : Tensor{};
    Tensors inputs{any_layout(normal(shape, device, dtype)),
                   any_layout(normal({count, shape[2]}, device, is_wide || any_bool() ? dtype : f32))};
    if (any_bool()) inputs.push_back(any_layout(normal({sequences, shape[2]}, device, dtype)));
    const auto options = [&](const Tensors& in) {
      return ShiftOptions{boundaries, in.size() > 2 ? in[2] : Tensor{}};
    };
    const auto used = [&](const Tensors& y, const Tensor& cache) {
      return all_of({y.begin() + first_used, y.end()}, is_wide ? cache : cache.detach());
    };
    expect_like_unfused(
        [&](const Tensors& in) {
          const Mixes mixes = token_mixes(in[0], in[1], options(in));
          return used(mixes.y, mixes.cache);
        },
        [&](const Tensors& in) {
          const Shifted shifted = token_shift_cached(in[0], options(in));
          return used(unfused_mixes(in[0], in[1], shifted.y), shifted.cache);
        },
        inputs);
  });
}

DEVICE_TEST("token_mixes: more tokens than the GPU has thread groups [slow]") {
  expect_like_unfused(
      [](const Tensors& in) { return stack(token_mixes(in[0], in[1]).y); },
      [](const Tensors& in) { return stack(unfused_mixes(in[0], in[1], token_shift(in[0]))); },
      {normal({3, 701, 384}, device, bf16), normal({6, 384}, device, bf16)});
}

DEVICE_TEST("token_mixes: bad arguments are refused") {
  const Tensor x = normal({1, 2, 4}, device);
  const Tensor mu = normal({3, 4}, device);
  CHECK(token_mixes(x, mu.slice(0, 0, 0)).y.empty());
  EXPECT_ERROR(token_mixes(x, mu.select(0, 0)), "token_mixes: mu must be [M, 4] for x f32[1,2,4]");
  EXPECT_ERROR(token_mixes(x, mu.to(f64)), "token_mixes: ");
  EXPECT_ERROR(token_mixes(x.select(0, 0), mu), "token_mixes: x must be [B, T, D]");
  EXPECT_ERROR(token_mixes(x, mu, {.cache = mu}), "token_mixes: cache must be [1,4] or [1,1,4]");
  EXPECT_FAULT(token_mixes(x, mu, {.cu_seqlens = integers({0, 1, 9}, device)}),
               "token_mixes: cu_seqlens must end at the 2 tokens");
}

}  // namespace
}  // namespace backreel::testing
