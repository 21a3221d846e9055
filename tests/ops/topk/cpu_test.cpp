#include <numeric>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "tests/ops/topk/topk_expectations.h"
#include "tests/support/cpu_testing.h"

// White-box cases for the CPU's filter.
namespace backreel::testing {
namespace {

CPU_TEST("top-k on the CPU: every short length, at each vector level") {
  with_each_vector_level([&] {
    for (int64_t length = 1; length <= 140; length += length < 70 ? 1 : 7) {
      expect_topk_like_reference(any_scores({3, length}, device, any_of(kFloats)), any_between(1, length),
                                 {.largest = any_bool(), .sorted = any_bool()});
    }
  });
}

CPU_TEST("top-k on the CPU: rows whose sampled lines are the best or the worst") {
  // The sample is the first 16 of every 256 scores, or 8 of 128 in f64.
  const Tensor is_sampled = cat({ones({128, 16}), zeros({128, 240})}, 1).reshape({-1});
  with_each_vector_level([&] {
    for (const DType dtype : {f32, f64}) {
      const Tensor rows = (normal({32768}, device) + (20 * is_sampled)).to(dtype);
      for (const bool largest : {true, false}) expect_topk_like_reference(rows, 1000, {.largest = largest});
    }
  });
}

CPU_TEST("top-k on the CPU: orders that defeat every sampled pivot") {
  // Whichever keys are sampled next get the lowest value left, so each round rules out very few.
  constexpr int64_t kLength = 1000;
  std::vector<int64_t> left(kLength);
  std::iota(left.begin(), left.end(), 0);
  std::vector<double> scores(kLength);
  double next = 0;
  for (int round = 0; round < 40; ++round, ++next) {
    const int64_t step = std::ssize(left) / 8;
    for (int64_t i = 7; i >= 0; --i) {
      scores[left[i * step]] = next;
      left.erase(left.begin() + (i * step));
    }
  }
  for (const int64_t position : left) scores[position] = next++;
  const Tensor row = floats(scores, {kLength}, device);
  with_each_vector_level([&] {
    for (const DType dtype : {f32, f64}) {
      for (const int64_t k : {300, 500}) expect_topk_like_reference(row.to(dtype), k, {});
    }
  });
}

CPU_TEST("top-k on the CPU: interleaved rows, deinterleaved together or too long to copy [slow]") {
  with_each_thread_count([&] {
    for (const Shape& shape : {Shape{3, 50, 37}, Shape{1, 40'000, 9}, Shape{1, 270'000, 2}}) {
      expect_topk_like_reference(any_scores(shape, device, any_of(kFloats)), 20, {.dim = 1});
    }
  });
}

#ifdef __x86_64__
// Linking a program with -ffast-math can do this to every thread.
CPU_TEST("top-k on the CPU: subnormals keep their rank where the processor reads them as 0") {
  const Tensor scores = floats({-1e-40, 0, -1, 1e-40}, {4}, device);
  constexpr unsigned kSubnormalsAreZero = 0x40;
  with_each_vector_level([&] {
    const unsigned usual = _mm_getcsr();
    _mm_setcsr(usual | kSubnormalsAreZero);
    const Tensor order = topk(scores, 4).indices;
    _mm_setcsr(usual);
    expect_values(order, {3, 1, 0, 2});
  });
}
#endif

CPU_TEST("top-k on the CPU: a k that is a large share of the row") {
  const Tensor rows = normal({2, 10'000}, device);
  with_each_vector_level([&] {
    for (const int64_t k : {2600, 6000, 9300, 9990}) {
      expect_topk_like_reference(rows.to(any_of(kFloats)), k, {.largest = any_bool(), .sorted = any_bool()});
    }
  });
}

CPU_TEST("top-k on the CPU: more candidates than a thread's scratch memory holds [slow]") {
  const Tensor rising = arange(400'000, {.dtype = f32}) + (100 * normal({400'000}, device));
  expect_topk_like_reference(rising.to(bf16), 250'000, {});
  expect_topk_like_reference(stack({rising, -rising}, 1).to(f64), 120'000, {.dim = 0});
}

}  // namespace
}  // namespace backreel::testing
