#pragma once

#include "tests/support/testing.h"

namespace backreel::testing {

// Normal values that TF32 holds exactly, so that allowing it loosens no check.
inline Tensor exact_in_tf32(const Shape& shape, Device device, DType dtype) {
  return normal(shape, device, dtype == f32 ? f16 : dtype).to(dtype);
}

// Sums of their products are exact, so that one lost term shows.
inline Tensor whole_numbers(const Shape& shape, Device device, DType dtype) {
  return randint(-3, 4, shape, {.device = device}).to(dtype);
}

// Forward and both gradients, from each kernel. An undefined `dy` stands for the backward of the sum.
inline void expect_gmm_like_reference(const Tensor& a_values, const Tensor& b_values, const Tensor& sizes,
                                      const Tensor& dy, const GmmOptions& options = {}) {
  const Tensor expected = reference::gmm(a_values, b_values, sizes, options);
  const reference::GmmGrads grads =
      reference::gmm_backward(dy.defined() ? dy : ones_like(expected), a_values, b_values, sizes, options);
  const auto differentiate = [&](const Tensor& a, const Tensor& b) {
    const Tensor out = gmm(a, b, sizes, options);
    dy.defined() ? out.backward(dy) : sum(out).backward();
    return out;
  };
  with_each_kernel(a_values.device(), [&] {
    Tensor a = leaf(a_values);
    Tensor b = leaf(b_values);
    const Tensor out = differentiate(a, b);
    CHECK(out.dtype() == a.dtype());
    expect_rounded(out, expected);
    expect_rounded(a.grad(), grads.da);
    expect_rounded(b.grad(), grads.db);

    // A gradient that is wanted alone has a launch of its own.
    a.clear_grad();
    differentiate(a, b_values);
    expect_rounded(a.grad(), grads.da);
    b.clear_grad();
    if (element_size(b.dtype()) == 2) b.set_grad_dtype(f32);
    differentiate(a_values, b);
    expect_rounded(b.grad(), grads.db);
  });
}

inline void expect_right_on_random_data(const std::vector<int64_t>& sizes, int64_t k, int64_t n,
                                        Device device, DType dtype) {
  const auto rows = sum(tensor(sizes)).item<int64_t>();
  for (const bool allow_tf32 : {false, true}) {
    if (allow_tf32 && (dtype != f32 || device.is_cpu())) return;
    const auto draw = [&](const Shape& shape) {
      return allow_tf32 ? exact_in_tf32(shape, device, dtype) : normal(shape, device, dtype);
    };
    const Tensor a = draw({rows, k});
    const Tensor dy = draw({rows, n});
    for (const bool trans_b : {false, true}) {
      INFO(dtype, ", ", rows, " rows, K ", k, ", N ", n, ", trans_b ", trans_b, ", allow_tf32 ", allow_tf32);
      const Tensor b = draw({std::ssize(sizes), trans_b ? n : k, trans_b ? k : n});
      expect_gmm_like_reference(a, b, integers(sizes, device), dy,
                                {.trans_b = trans_b, .allow_tf32 = allow_tf32});
    }
  }
}

}  // namespace backreel::testing
