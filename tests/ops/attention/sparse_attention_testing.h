#pragma once

#include "tests/ops/attention/attention_testing.h"

// What the tests of sparse attention share.
namespace backreel::testing {

// Without a `v`, the values are a slice of k on the tape. Then dk includes dv, and the results' dv is empty.
struct SparseCase {
  Tensor q, k, v, dy, indices;
  SparseAttentionOptions options = {};
  bool has_exact_scores = false;

  bool folds() const { return !v.defined(); }
  Tensor values() const { return folds() ? k.slice(3, 0, dy.size(3)) : v; }

  SparseCase clone() const {
    return {q.clone(),       k.clone(), folds() ? v : v.clone(), dy.clone(),
            indices.clone(), options,   has_exact_scores};
  }
};

// Keys at random, so that some are listed twice, with padding in about a fifth of the slots.
inline Tensor any_lists(const Shape& shape, int64_t keys, Device device) {
  const Tensor listed = randint(0, std::max<int64_t>(keys, 1), shape, {.device = device});
  return where(randint(0, keys > 0 ? 5 : 1, shape, {.device = device}) > 0, listed, -1).to(i32);
}

inline SparseCase sparse_case(const AttentionSizes& n, int64_t count, Device device, DType dtype) {
  const AttentionCase c = normal_case(n, device, dtype);
  return {c.q, c.k, c.v, c.dy, any_lists({n.batch, n.queries, n.groups, count}, n.keys, device)};
}

// The shape that Hopper's kernels take.
inline SparseCase deepseek_case(AttentionSizes n, int64_t count, Device device, DType dtype) {
  n.width = 576;
  n.value_width = 512;
  SparseCase c = sparse_case(n, count, device, dtype);
  c.v = {};
  return c;
}

inline Tensors results_of(const SparseCase& c) {
  const Tensor q = leaf(c.q);
  const Tensor k = leaf(c.k);
  const Tensor v = c.folds() ? k.slice(3, 0, c.dy.size(3)) : leaf(c.v);
  const Tensor out = sparse_attention(q, k, v, c.indices, c.options);
  out.backward(c.dy);
  return {out.detach(), q.grad(), k.grad(), c.folds() ? k.grad().slice(3, 0, 0) : v.grad()};
}

// Adds dv to the first columns of dk.
inline Tensors folded(const Tensors& results) {
  const Tensor& dk = results[2];
  const int64_t width = results[3].size(3);
  return {results[0], results[1], cat({dk.slice(3, 0, width) + results[3], dk.slice(3, width)}, 3),
          dk.slice(3, 0, 0)};
}

// The reference's results, and how far a kernel's may be from them.
class Expectation {
 public:
  explicit Expectation(const SparseCase& c) : dtype_(c.q.dtype()) {
    const Tensor v = c.values();
    const auto grads = reference::sparse_attention_backward(c.dy, c.q, c.k, v, c.indices, c.options);
    results_ = {reference::sparse_attention(c.q, c.k, v, c.indices, c.options), grads.dq, grads.dk, grads.dv};
    const Tensor lists = c.indices.to(Device::cpu()).to(i64).transpose(1, 2).unsqueeze(4);
    tolerances_ = tolerances_of({c.q, c.k, v, c.dy, {.scale = c.options.scale}, c.has_exact_scores}, results_,
                                sum(lists == arange(c.k.size(1)), 3));
  }

  const Tensors& results() const { return results_; }
  const Tensors& tolerances() const { return tolerances_; }

  void check(const Tensors& actual) const {
    const bool folds = actual[3].shape() != results_[3].shape();
    const Tensors results = folds ? folded(results_) : results_;
    const Tensors tolerances = folds ? folded(tolerances_) : tolerances_;
    for_each_result([&](size_t i) {
      CHECK(actual[i].dtype() == dtype_);
      expect_within(actual[i], results[i], tolerances[i]);
    });
  }

 private:
  DType dtype_;
  Tensors results_, tolerances_;
};

// With few SMs, a block of a persistent kernel takes several lists.
inline void with_each_sparse_kernel(Device device, const std::function<void()>& body) {
  const auto with = [&](std::string_view kernel, const detail::KernelOverride& setting) {
    INFO(kernel);
    const detail::Override forced(detail::kernel_override, setting);
    body();
  };
  if (device.is_cuda()) with("the plain kernel", {.choice = detail::KernelChoice::plain});
  with("the default kernel", {});
  if (device.is_cuda()) with("on one SM", {.multiprocessors = 1});
  if (device.is_cuda()) with("on three SMs", {.multiprocessors = 3});
}

inline std::string describe(const SparseCase& c) {
  return printed(c.q.dtype()) + " q " + printed(c.q.shape()) + ", v " + printed(c.values().shape()) +
         (c.folds() ? " in k" : "") + ", indices " + printed(c.indices.shape()) + ", scale " +
         printed(c.options.scale.value_or(kNan));
}

// Forward and backward, by every kernel, and forward again with nothing tracked.
inline void expect_like_reference(const SparseCase& c) {
  INFO(describe(c));
  const Expectation expected(c);
  with_each_sparse_kernel(c.q.device(), [&] {
    const Tensors actual = results_of(c);
    expected.check(actual);
    expect_same_bits(sparse_attention(c.q, c.k, c.values(), c.indices, c.options), actual[0]);
  });
}

inline void expect_same_results(const Tensors& actual, const Tensors& expected,
                                Where where = Where::current()) {
  for_each_result([&](size_t i) { expect_same_bits(actual[i], expected[i], where); });
}

// Makes the cases of a SPARSE_TEST.
struct SparseCases {
  Device device;
  bool is_deepseek;

  std::vector<DType> dtypes() const {
    return is_deepseek ? std::vector{f16, bf16} : std::vector{f16, bf16, f32};
  }

  // It chooses the widths, and the heads of each group.
  SparseCase make(AttentionSizes n, int64_t count, DType dtype = bf16) const {
    n.heads = n.groups * (is_deepseek ? any_of(std::array{16, 72}) : any_of(std::array{1, 5}));
    n.width = 48;
    n.value_width = 24;
    return is_deepseek ? deepseek_case(n, count, device, dtype) : sparse_case(n, count, device, dtype);
  }
};

}  // namespace backreel::testing

#define BACKREEL_SPARSE_TEST(name, body)                                                      \
  static void body(::backreel::Device device, const ::backreel::testing::SparseCases& cases); \
  DEVICE_TEST("sparse_attention: " name) { body(device, {device, false}); }                   \
  GPU_TEST("sparse_attention at DeepSeek's shape: " name) { body(device, {device, true}); }   \
  static void body([[maybe_unused]] ::backreel::Device device, const ::backreel::testing::SparseCases& cases)

// Opens a body that has a `device` and `cases`. It runs on both devices, and on a GPU at DeepSeek's shape
// too.
#define SPARSE_TEST(name) BACKREEL_SPARSE_TEST(name, DOCTEST_ANONYMOUS(sparse_test_body_))
