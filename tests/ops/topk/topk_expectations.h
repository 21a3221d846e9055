#pragma once

#include "ops/common/kernel_override.h"
#include "tests/support/testing.h"

// What the tests of top-k share.
namespace backreel::testing {

// Calls the body once for each kernel, and for those that filter also with the fallback forced.
inline void with_each_topk_kernel(Device device, const std::function<void()>& body) {
  using enum detail::KernelChoice;
  if (device.is_cpu()) return body();
  const std::array<std::pair<std::string_view, detail::KernelOverride>, 9> choices{{
      {"the default kernel", {}},
      {"the plain kernel", {.choice = plain}},
      {"the plain kernel, with split rows", {.choice = plain, .split = true}},
      {"the plain kernel, with few blocks and short lists",
       {.choice = plain, .split = true, .multiprocessors = 2, .chunk_bytes = 1}},
      {"the plain kernel, with the fallback",
       {.choice = plain, .multiprocessors = 1, .force_fallback = true}},
      {"whole long rows", {.split = false}},
      {"split rows", {.split = true}},
      {"whole long rows, with the fallback", {.split = false, .force_fallback = true}},
      {"split rows, with the fallback", {.split = true, .force_fallback = true}},
  }};
  for (const auto& choice : choices) {
    INFO(choice.first);
    const detail::Override forced(detail::kernel_override, choice.second);
    body();
  }
}

inline void expect_selection_like_reference(const Tensor& scores, const Tensor& starts, const Tensor& ends,
                                            int64_t k, Where where = Where::current()) {
  INFO("scores ", printed(scores.dtype()), printed(scores.shape()), ", k ", k);
  const Tensor expected = reference::topk_selector(scores, starts, ends, k);
  with_each_topk_kernel(scores.device(),
                        [&] { expect_same_bits(topk_selector(scores, starts, ends, k), expected, where); });
}

inline void expect_topk_like_reference(const Tensor& x, int64_t k, const TopKOptions& options,
                                       Where where = Where::current()) {
  INFO("x ", printed(x.dtype()), printed(x.shape()), ", k ", k, ", largest ", options.largest, ", sorted ",
       options.sorted);
  const TopK expected = reference::topk(x, k, options);
  with_each_topk_kernel(x.device(), [&] {
    const TopK found = topk(x, k, options);
    expect_same_bits(found.indices, expected.indices, where);
    expect_exact(found.values, expected.values, where);
  });
}

// Smooth, clustered, full of ties, mostly zero, subnormal, or with few or only special values.
inline Tensor any_scores(const Shape& shape, Device device, DType dtype) {
  const auto special = [&] {
    const Tensor values = floats({kNan, -kNan, kInf, -kInf, 0.0, -0.0, 1e-40, -1}, {8, 1}, device, f64);
    return embedding(randint(0, 8, shape), values).reshape(shape);
  };
  Tensor scores = normal(shape, device, f64);
  const int64_t kind = any_between(0, 6);
  if (kind == 1) scores = 1000 + (scores / 100);
  if (kind == 2) scores = scores.to(i32);
  if (kind == 3) scores = relu(scores - 2.5) * (any_bool() ? 1 : -1);
  if (kind == 4) scores = scores * (dtype == f16 ? 1e-6 : 1e-39);
  if (kind == 5) scores = special();
  if (kind == 6) scores = where(rand(shape, {.device = device}) < 0.01, special(), scores);
  return any_layout(scores.to(dtype));
}

}  // namespace backreel::testing
