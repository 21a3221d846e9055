#include "tests/support/cpu_testing.h"

// What the everyday ops promise alike.
namespace backreel::testing {
namespace {

// For x [rows, 8 n].
Tensor through_all(const Tensors& in) {
  const Tensors halves = split(in[0], in[0].size(1) / 2, 1);
  const Tensor gated = normalize(swiglu(halves[0], halves[1]), 1);
  const auto [values, indices] = sort(gelu_tanh(gated) + pow(2, softplus(gated)), {.descending = true});
  const Tensor cube = (tril(values, 1) + triu(rsqrt(values), 3)).reshape({values.size(0), -1, 4});
  const Tensor reduced =
      sum(cube, {0, 2}) + mean(cube, {0, 2}) + logsumexp(cube, {0, 2}) + amax(cube, {0, 2});
  return cat({reduced, unbind(norm(cube, 2), 1)[0], bincount(indices, indices.size(1), gated)});
}

Tensors result_and_gradient(const Function& function, const Tensor& values) {
  const Tensor x = leaf(values);
  const Tensor y = function({x});
  sum(square(y)).backward();
  return {y, x.grad()};
}

void expect_same(const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < expected.size(); ++i) expect_same_bits(actual[i], expected[i]);
}

DEVICE_TEST("everyday ops: capture and checkpoint give the bits of an eager call") {
  for (const DType dtype : {f32, bf16}) {
    const Function gradient = capture(device, [](const Tensors& in) {
      const Function recomputed = [](const Tensors& given) { return checkpoint(through_all, given); };
      return result_and_gradient(recomputed, in[0])[1];
    });
    for (int call = 0; call < 3; ++call) {
      const Tensor x = normal({5, 16}, device, dtype);
      expect_same_bits(gradient({x}), result_and_gradient(through_all, x)[1]);
    }
  }
}

CPU_TEST("everyday ops: the same bits for any number of threads, and at each vector level") {
  const Tensor x = normal({70, 520}, device);
  const Tensors expected = result_and_gradient(through_all, x);
  const auto again = [&] { expect_same(result_and_gradient(through_all, x), expected); };
  with_each_thread_count(again);
  with_each_vector_level(again);
}

}  // namespace
}  // namespace backreel::testing
