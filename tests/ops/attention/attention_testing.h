#pragma once

#include <algorithm>
#include <cmath>

#include "ops/common/kernel_override.h"
#include "tests/support/testing.h"

// What the tests of attention share.
namespace backreel::testing {

struct AttentionSizes {
  int64_t batch = 1, queries, keys, heads = 2, groups = 1, width = 16, value_width = width;
};

inline constexpr std::array<AttentionSizes, 7> kEmptySizes{
    {{.batch = 0, .queries = 3, .keys = 4},
     {.queries = 0, .keys = 4},
     {.queries = 3, .keys = 0},
     {.queries = 3, .keys = 4, .heads = 0},
     {.queries = 3, .keys = 4, .heads = 0, .groups = 0},
     {.queries = 3, .keys = 4, .width = 0, .value_width = 8},
     {.queries = 3, .keys = 4, .value_width = 0}}};

struct AttentionCase {
  Tensor q, k, v, dy;
  AttentionOptions options;
  bool has_exact_scores = false;  // Every sum within q . k fits f32.
};

inline AttentionCase normal_case(const AttentionSizes& n, Device device, DType dtype,
                                 const AttentionOptions& options = {}) {
  return {.q = normal({n.batch, n.queries, n.heads, n.width}, device, dtype),
          .k = normal({n.batch, n.keys, n.groups, n.width}, device, dtype),
          .v = normal({n.batch, n.keys, n.groups, n.value_width}, device, dtype),
          .dy = normal({n.batch, n.queries, n.heads, n.value_width}, device, dtype),
          .options = options};
}

// "Results" are these four, in this order.
inline constexpr std::array<std::string_view, 4> kResultNames{"out", "dq", "dk", "dv"};

inline Tensors results_of(const AttentionCase& c) {
  const Tensors in{leaf(c.q), leaf(c.k), leaf(c.v)};
  const Tensor out = attention(in[0], in[1], in[2], c.options);
  out.backward(c.dy);
  return {out.detach(), in[0].grad(), in[1].grad(), in[2].grad()};
}

inline Tensors reference_results_of(const AttentionCase& c) {
  const reference::AttentionGrads grads = reference::attention_backward(c.dy, c.q, c.k, c.v, c.options);
  return {reference::attention(c.q, c.k, c.v, c.options), grads.dq, grads.dk, grads.dv};
}

inline void for_each_result(const std::function<void(size_t)>& body) {
  for (size_t i = 0; i < kResultNames.size(); ++i) {
    INFO(kResultNames[i]);
    body(i);
  }
}

inline void with_each_attention_kernel(Device device, const std::function<void()>& body) {
  using enum detail::KernelChoice;
  const auto with = [&](std::string_view kernel, const detail::KernelOverride& setting) {
    INFO(kernel);
    const detail::Override forced(detail::kernel_override, setting);
    body();
  };
  with("the default kernel", {});
  if (device.is_cpu()) return;
  with("the plain kernel", {.choice = plain, .split = false});
  with("the plain kernel, split", {.choice = plain, .split = true});
  with("for 99 KiB of shared memory", {.choice = portable, .shared_bytes_per_block = 99 << 10});
  with("unsplit, on one SM", {.choice = portable, .split = false, .multiprocessors = 1});
  with("split", {.choice = portable, .split = true});
  with("Hopper's, unsplit, on two SMs", {.choice = tuned, .split = false, .multiprocessors = 2});
  with("Hopper's, split", {.choice = tuned, .split = true});
}

// Booleans [B or 1, 1, T, S] on the CPU, straight from the definitions.
inline Tensor mask_of(const AttentionCase& c) {
  const AttentionOptions& options = c.options;
  const int64_t queries = c.q.size(1);
  const int64_t keys = c.k.size(1);
  const Tensor i = arange(queries).unsqueeze(1);
  const Tensor j = arange(keys);
  const Tensor given = options.kv_lengths.defined() ? options.kv_lengths : tensor({keys});
  const Tensor lengths = given.to(Device::cpu()).to(i64).reshape({given.numel(), 1, 1, 1});
  const Tensor age = i + lengths - static_cast<double>(queries) - j;
  Tensor mask = (j < lengths).expand(age.shape());
  if (options.causal) mask = mask & (age >= 0);
  if (options.window > 0) mask = mask & (age < static_cast<double>(options.window));
  if (options.cu_seqlens.defined()) {
    const Tensor sequence = sum(i >= options.cu_seqlens.to(Device::cpu()).to(i64), 1);
    mask = mask & (sequence.unsqueeze(1) == sequence);
  }
  return mask;
}

// The error that rounding may leave in each element of the results. A kernel may round P and dS to the dtype,
// and take dS from the rounded output. Such errors are independent, so their squares add. The bound is 2% in
// bf16 and 0.3% in f16 of the element's own terms, so that one key too few or too many shows.
// `seen` is [B or 1, G or 1, T, S]: how often each query sees each key.
inline Tensors tolerances_of(const AttentionCase& c, const Tensors& expected, const Tensor& seen) {
  const DType dtype = c.q.dtype();
  const double arithmetic = dtype == f64 ? 0x1p-49 : 0x1p-20;
  const double rounding = arithmetic + (dtype == bf16 ? 0x1p-8 : 0) + (dtype == f16 ? 0x1p-11 : 0);
  const double underflow = dtype == f16 ? 0x1p-25 : 0x1p-60;  // Kernels may flush a P this small.
  const auto bound = [&](const Tensor& squares, size_t i) {
    return 4 * (sqrt(squares + square(rounding * expected[i])) + underflow);
  };
  if (c.dy.numel() == 0 || c.v.numel() == 0) {
    return {zeros_like(expected[0]), zeros_like(expected[1]), zeros_like(expected[2]),
            zeros_like(expected[3])};
  }

  // Each becomes [B, G, rows, width], where a row is a token's head in the group.
  const int64_t batch = c.k.size(0);
  const int64_t groups = c.k.size(2);
  const auto by_head = [&](const Tensor& x) {
    const Tensor grouped =
        x.to(Device::cpu()).to(f64).reshape({batch, x.size(1), groups, x.size(2) / groups, x.size(3)});
    return grouped.transpose(1, 2).reshape({batch, groups, x.size(1) * x.size(2) / groups, x.size(3)});
  };
  const auto by_token = [&](const Tensor& x, size_t i) {
    const Shape& shape = expected[i].shape();
    return x.reshape({batch, groups, shape[1], shape[2] / groups, shape[3]}).transpose(1, 2).reshape(shape);
  };
  const auto dots = [](const Tensor& a, const Tensor& b) { return matmul(a, b.transpose(2, 3)); };
  const auto over_queries = [](const Tensor& a, const Tensor& b) { return matmul(a.transpose(2, 3), b); };
  const Tensor times = seen.to(f64)
                           .unsqueeze(3)
                           .expand({batch, groups, -1, c.q.size(2) / groups, -1})
                           .reshape({batch, groups, -1, c.k.size(1)});
  const Tensor q = by_head(c.q);
  const Tensor k = by_head(c.k);
  const Tensor v = by_head(c.v);
  const Tensor dy = by_head(c.dy);
  const Tensor out = by_head(expected[0]);
  const double scale = c.options.scale.value_or(1 / std::sqrt(std::max<int64_t>(c.q.size(3), 1)));
  const Tensor weights = times * softmax(where(times > 0, scale * dots(q, k), -1e300), 3);
  const Tensor p = where(times > 0, weights / sum(weights, 3, true), 0);
  const Tensor ds = scale * p * (dots(dy, v) - sum(dy * out, 3, true));

  // From here on, the squares of errors.
  const Tensor terms = std::abs(scale) * max(dots(abs(q), abs(k)), 3, true).values;
  // Of exact scores only the distance from the max is rounded, and only a short one matters.
  const Tensor relative = square(rounding + arithmetic * (c.has_exact_scores ? minimum(terms, 8) : terms));
  const Tensor lost = square(times) * std::pow(underflow * std::max(std::abs(scale), 1.0), 2);
  const Tensor of_p = relative * square(p) + lost;
  const Tensor of_out = matmul(of_p, square(v)) + relative * square(out);
  const Tensor of_delta = sum(square(dy) * of_out, 3, true);
  const Tensor of_dp = arithmetic * arithmetic * dots(square(dy), square(v));
  const Tensor of_ds = relative * square(ds) + square(scale * p) * (of_dp + of_delta) + lost;
  const Tensor of_dq = matmul(of_ds, square(k)) + of_delta * square(scale * matmul(p, k));
  return {bound(by_token(of_out, 0), 0), bound(by_token(of_dq, 1), 1),
          bound(by_token(over_queries(of_ds, square(q)), 2), 2),
          bound(by_token(over_queries(of_p, square(dy)), 3), 3)};
}

inline Tensors tolerances_of(const AttentionCase& c, const Tensors& expected) {
  return tolerances_of(c, expected, mask_of(c));
}

inline void expect_zeros(const Tensor& x, Where where = Where::current()) {
  expect_exact(x, zeros_like(x), where);
}

inline void expect_within(const Tensor& actual, const Tensor& expected, const Tensor& tolerance) {
  REQUIRE(actual.shape() == expected.shape());
  const Tensor values = actual.to(Device::cpu()).to(f64);
  const Tensor is_wrong = ~(abs(values - expected) <= tolerance);
  const auto wrong = sum(is_wrong).item<int64_t>();
  const auto first_wrong = [&] {
    const auto at = argmax(is_wrong.to(i32)).item<int64_t>();
    const auto element = [&](const Tensor& x) {
      return printed(x.reshape({-1}).select(0, at).item<double>());
    };
    Shape index = actual.shape();
    for (int64_t axis = 3, rest = at; axis >= 0; rest /= actual.size(static_cast<int>(axis--))) {
      index[axis] = rest % index[axis];
    }
    return "first at " + printed(index) + " of " + printed(actual.shape()) + ": " + element(values) +
           " is not within " + element(tolerance) + " of " + element(expected);
  };
  const std::string complaint = wrong == 0 ? "" : first_wrong();
  CHECK_MESSAGE(wrong == 0, complaint);
}

// Forward and backward, by every kernel, and forward again with nothing tracked.
inline void expect_like_reference(const AttentionCase& c) {
  INFO(printed(c.q.dtype()), " q ", printed(c.q.shape()), ", v ", printed(c.v.shape()), ", causal ",
       c.options.causal, ", window ", c.options.window, ", scale ", c.options.scale.value_or(kNan),
       ", cu_seqlens ", printed(c.options.cu_seqlens), ", kv_lengths ", printed(c.options.kv_lengths));
  const Tensors expected = reference_results_of(c);
  const Tensors tolerances = tolerances_of(c, expected);
  with_each_attention_kernel(c.q.device(), [&] {
    const Tensors actual = results_of(c);
    for_each_result([&](size_t i) {
      CHECK(actual[i].dtype() == c.q.dtype());
      expect_within(actual[i], expected[i], tolerances[i]);
    });
    expect_same_bits(attention(c.q, c.k, c.v, c.options), actual[0]);
  });
}

}  // namespace backreel::testing
