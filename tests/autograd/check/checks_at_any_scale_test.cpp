// Right answers must pass and wrong ones fail, however large or small the data.
#include <cmath>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

constexpr std::array kScales{1e-8, 1e-4, 1.0, 1e4, 1e8};

bool is_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {}) {
  CheckReport report;
  report.add("result", actual, expected, tolerance);
  const bool threw =
      error_from([&] { assert_close(actual, expected, tolerance); }).starts_with("assert_close: ");
  CHECK(report.passed() == !threw);
  return !threw;
}

Tensor on_cpu_in_f64(const Tensor& values) { return values.detach().to(Device::cpu()).to(f64); }

Tensor scaled_normal(const Shape& shape, Device device, DType dtype, double scale) {
  return (normal(shape, device, f64) * scale).to(dtype);
}

// f16 holds only the middle one of the scales.
void for_each_dtype_and_scale(const std::function<void(DType, double)>& body) {
  for (const DType dtype : kFloats) {
    for (const double scale : kScales) {
      CAPTURE(dtype);
      CAPTURE(scale);
      if (dtype != f16 || scale == 1) body(dtype, scale);
    }
  }
}

Tensor with_gradient_times(double factor, const Tensor& x) {
  return record("skew", {x}, x, [factor](const Tensor& grad) { return grad * factor; });
}

Tensor attention_weights(const Tensors& in) { return softmax(matmul(in[0], in[1]), -1); }

void expect_verdict(const CheckReport& report, bool is_right, Where where = Where::current()) {
  INFO("checked at line ", where.line(), ":\n", printed(report));
  CHECK(report.passed() == is_right);
}

DEVICE_TEST("assert_close: passes right GEMMs and fails wrong ones at any scale") {
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    const Tensor a = scaled_normal({40, 300}, device, dtype, scale);
    const Tensor b = normal({300, 24}, device, dtype);
    const Tensor expected = matmul(on_cpu_in_f64(a), on_cpu_in_f64(b));
    const Tensor right = matmul(a, b);
    const Tensor one_wrong = right.clone();
    one_wrong.select(0, 7).select(0, 7).fill_(expected.select(0, 7).select(0, 7).item<double>() +
                                              (3 * scale));
    for (const int64_t reduce_dim : {int64_t{1}, int64_t{300}, int64_t{1} << 40}) {
      const Tolerance tolerance{.reduce_dim = reduce_dim};
      CHECK(is_close(right, expected, tolerance));
      CHECK_FALSE(is_close(zeros_like(right), expected, tolerance));
      CHECK_FALSE(is_close(right * 1.05, expected, tolerance));
      CHECK_FALSE(is_close(one_wrong, expected, tolerance));
    }
    CHECK(error_ratio(expected * 1.05, expected) == doctest::Approx(0.05));
  });
}

DEVICE_TEST("assert_close: passes a right softmax and its gradient at any scale") {
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    const Tensor x = leaf(normal({64, 64}, device, dtype) * (element_size(dtype) == 2 ? 1 : 8));
    const Tensor dy = scaled_normal({64, 64}, device, dtype, scale);
    const Tensor wide = leaf(on_cpu_in_f64(x));
    const Tensor actual = softmax(x, -1);
    const Tensor expected = softmax(wide, -1);
    actual.backward(dy);
    expected.backward(on_cpu_in_f64(dy));
    CHECK_NOTHROW(assert_close(actual, expected));
    CHECK_NOTHROW(assert_close(x.grad(), wide.grad()));
    CHECK_FALSE(is_close(x.grad() * 1.05, wide.grad()));
  });
}

DEVICE_TEST("assert_close: passes a small gradient whose terms were rounded on their way") {
  for (const DType dtype : kFloats) {
    const Tensor x = normal({256, 8}, device, dtype);
    const Tensor target = normal({256, 12}, device, dtype);
    const Tensor w = leaf(zeros({8, 12}, {dtype, device}));
    mse_loss(matmul(x, w), target).backward();
    const Tensor expected =
        matmul(on_cpu_in_f64(x).transpose(0, 1), on_cpu_in_f64(target)) * (-2.0 / 256 / 12);
    CHECK_NOTHROW(assert_close(w.grad(), expected));
    CHECK_FALSE(is_close(w.grad() * 1.05, expected));
  }
}

DEVICE_TEST("assert_close: zeros are not the gradient of a large mean, or of a long sum") {
  for (const DType dtype : kFloats) {
    const Tensor x = leaf(normal({512, 512}, device, dtype));
    mse_loss(x, zeros_like(x)).backward();
    const Tensor expected = on_cpu_in_f64(x) * (2.0 / 512 / 512);
    CHECK_NOTHROW(assert_close(x.grad(), expected));
    CHECK_FALSE(is_close(zeros_like(x), expected));
  }
  const Tensor db = normal({4, 8}, device) * 0.67;
  CHECK_FALSE(is_close(zeros_like(db), db, {.reduce_dim = 16384}));
}

CPU_TEST("assert_close: masks and huge values hide no error in the rest") {
  for (const double scale : kScales) {
    for (const DType dtype : {bf16, f32}) {
      const auto expect_error_is_seen = [&](const Tensor& scores, const Tensor& others,
                                            const Tensor& is_other) {
        const Tensor expected = where(is_other, others, scores) * scale;
        CHECK(is_close(expected.to(dtype), expected));
        CHECK_FALSE(is_close((where(is_other, others, scores * 1.05) * scale).to(dtype), expected));
      };
      const Tensor scores = normal({64, 64}, device, f64);
      for (const double mask : {-100.0, -1e4, -1e9, -1e25}) {
        INFO(dtype, " at scale ", scale, " beside ", mask);
        expect_error_is_seen(scores, ones_like(scores) * mask, rand({64, 64}) < 0.97);
        expect_error_is_seen(scores, scores + mask, rand({64, 64}) < 0.5);
        expect_error_is_seen(scores, normal({64, 64}, device, f64) * mask, rand({64, 64}) < 0.02);
        expect_error_is_seen(full({4}, 0.6, {.dtype = f64}), full({4}, std::max(mask, -1e3), {.dtype = f64}),
                             arange(4) < 3);
      }
    }
  }
  CHECK_FALSE(is_close(tensor({-1e9, -1e9, 0.01}), tensor({-1e9, -1e9, 0.0})));
}

DEVICE_TEST("gradcheck: passes right gradients and fails wrong ones at any scale") {
  using Unary = Tensor (*)(const Tensor&);
  const std::vector<std::pair<const char*, Unary>> functions{
      {"cube", [](const Tensor& x) { return x * x * x; }},
      {"log", [](const Tensor& x) { return log(abs(x)); }},
      {"log of 1 + x", [](const Tensor& x) { return log(1 + abs(x)); }},
      {"sin", [](const Tensor& x) { return sin(x); }},
      {"relu", [](const Tensor& x) { return relu(x); }},
      {"mean square", [](const Tensor& x) { return mean(square(x)); }},
      {"shrunk", [](const Tensor& x) { return x * 1e-12; }},
      {"offset", [](const Tensor& x) { return (x + 1e6) - 1e6; }},
      {"beside a mask", [](const Tensor& x) { return cat({x * x, x - 1e9, ones_like(x) * -1e30}, 0); }},
  };
  for (const double scale : kScales) {
    const Tensor x = floats({0.3, -1.2, 0.8, -0.05}, {4}, device, f64) * scale;
    for (const auto& named : functions) {
      for (const double factor : {1.0, 1.01, 0.0}) {
        INFO(std::string(named.first), " at scale ", scale, " with its gradient times ", factor);
        const auto function = [&](const Tensors& in) {
          return named.second(with_gradient_times(factor, in[0]));
        };
        expect_verdict(gradcheck(function, {x}), factor == 1);
      }
    }
  }
}

CPU_TEST("gradcheck: tells a flat stretch from a kink, and a true zero from a small fault, at any scale") {
  for (const double scale : kScales) {
    CAPTURE(scale);
    const auto leaks = [](const Tensors& in) {
      return record("relu", in, relu(in[0]), [](const Tensor& dy) { return dy * 1; });
    };
    expect_verdict(gradcheck(leaks, {tensor({-scale, scale})}), false);

    const Tensor x = scaled_normal({3, 5}, device, f64, scale);
    const auto centred_sum = [](const Tensors& in) { return sum(in[0] - mean(in[0])); };
    expect_verdict(gradcheck(centred_sum, {x}), true);
    expect_verdict(gradcheck([](const Tensors& in) { return sum(softmax(in[0], -1)); }, {x}), true);
    const auto slightly_off = [](const Tensors& in) {
      return sum(in[0] - mean(with_gradient_times(1 + 1e-6, in[0])));
    };
    expect_verdict(gradcheck(slightly_off, {x}), false);
  }
  expect_verdict(gradcheck([](const Tensors& in) { return softmax(in[0], 0); }, {tensor({1.0, -kInf, 2.0})}),
                 true);
}

DEVICE_TEST(
    "gradcheck: passes gradients that are lost in rounding, but not a rule that ignores its gradient") {
  const std::vector<Function> functions{
      [](const Tensors& in) { return sum(softmax(in[0] + in[1], -1)) - 3; },
      [](const Tensors& in) { return in[0] * in[1] / in[0]; },
      [](const Tensors& in) { return softmax(in[0] * in[1] * 10, -1); },
      [](const Tensors& in) { return cross_entropy(in[0] * 20 + in[1], argmax(in[0], 1)); },
  };
  const auto ignores_dy = [](const Tensors& in) {
    return record("ignores_dy", in, in[0] * 2, [](const Tensor& dy) { return ones_like(dy) * 2; });
  };
  for (const double scale : {1e-8, 1.0, 1e4}) {
    CAPTURE(scale);
    const Tensor x = scaled_normal({3, 4}, device, f64, scale);
    for (const Function& function : functions) {
      expect_verdict(gradcheck(function, {x, normal({3, 4}, device, f64)}), true);
    }
    expect_verdict(gradcheck(ignores_dy, {x}), false);
  }
}

// The faults stay off in f64, as a fault in a 16-bit or GPU kernel would.
Function with_faults(const Function& function, double in_output, double in_gradient) {
  return [=](const Tensors& in) {
    if (in[0].dtype() == f64) return function(in);
    return with_gradient_times(1 / in_output,
                               function({in[0], with_gradient_times(in_gradient, in[1])}) * in_output);
  };
}

DEVICE_TEST("compare_with_cpu: passes right GEMMs and fails wrong ones at any scale") {
  const Function gemm = [](const Tensors& in) { return matmul(in[0], in[1]); };
  const Function masked = [](const Tensors& in) {
    return where(arange(12, {.device = in[0].device()}) < 2, matmul(in[0], in[1]), -1e30);
  };
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    const Tensors inputs{scaled_normal({16, 40}, device, dtype, scale),
                         scaled_normal({40, 12}, device, dtype, scale)};
    expect_verdict(compare_with_cpu(gemm, inputs), true);
    if (dtype == f64) return;
    for (const double fault : {1.06, 0.0}) {
      expect_verdict(compare_with_cpu(with_faults(gemm, 1, fault), inputs), false);
    }
    expect_verdict(compare_with_cpu(with_faults(gemm, 1.06, 1), inputs), false);
    if (dtype == f16) return;
    expect_verdict(compare_with_cpu(masked, inputs), true);
    const auto wrong_scores = [&](const Tensors& in) {
      return masked({in[0], in[1] + (in[1].detach() * (in[1].dtype() == f64 ? 0 : 0.1))});
    };
    CHECK(compare_with_cpu(wrong_scores, inputs).rows()[0].mismatches > 0);
  });
}

void check_chain(Device device, int seeds) {
  for_each_seed(seeds, [&] {
    for (const DType dtype : {bf16, f16, f32}) {
      CAPTURE(dtype);
      const Tensors inputs{normal({64, 64}, device, dtype), normal({64, 64}, device, dtype)};
      expect_verdict(compare_with_cpu(attention_weights, inputs), true);
      expect_verdict(compare_with_cpu(with_faults(attention_weights, 1.05, 1), inputs), false);
      expect_verdict(compare_with_cpu(with_faults(attention_weights, 1, 1.05), inputs), false);
      // Here it is the rounding of the large logits that counts, far more than that of the inputs.
      const Tensors of_one_sign{rand({16, 256}, {dtype, device}), rand({256, 16}, {dtype, device})};
      expect_verdict(compare_with_cpu(attention_weights, of_one_sign), true);
    }
  });
}

DEVICE_TEST("compare_with_cpu: passes a chain that magnifies rounding, and fails a fault of 5% in it") {
  check_chain(device, 2);
}

DEVICE_TEST("compare_with_cpu: judges that chain rightly on many seeds [slow]") { check_chain(device, 40); }

DEVICE_TEST("compare_with_cpu: a true zero may have rounding noise, and no more") {
  const Function total = [](const Tensors& in) { return sum(softmax(in[0], -1), -1) * in[1]; };
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    const Tensors inputs{normal({8, 16}, device, dtype), scaled_normal({8}, device, dtype, scale)};
    expect_verdict(compare_with_cpu(total, inputs), true);
    const auto leaky = [&](const Tensors& in) {
      return total(in) + (sum(in[0] - in[0].detach(), -1) * (in[0].dtype() == f64 ? 0 : 0.01 * scale));
    };
    if (dtype != f64) expect_verdict(compare_with_cpu(leaky, inputs), false);
  });
}

DEVICE_TEST("compare_with_cpu: an op's own noise does not widen what it is allowed") {
  const auto noisy = [](const Tensors& in) {
    const Tensor noise = randn(in[0].shape(), {.dtype = in[0].dtype(), .device = in[0].device()});
    return in[0] * (1 + (noise * (in[0].dtype() == f64 ? 0 : 0.1)));
  };
  expect_verdict(compare_with_cpu(noisy, {normal({200}, device, bf16)}), false);
}

CPU_TEST("compare_with_cpu: rounds nothing that the function borrows") {
  std::vector<double> table{0.1, 0.2, 0.3};
  const Tensor captured = tensor(table);
  const auto wrong = [&](const Tensors& in) {
    return in[0].dtype() == f64 ? in[0] * captured * from_blob(table.data(), f64, {3}) : in[0] * 1;
  };
  expect_verdict(compare_with_cpu(wrong, {normal({3}, device, bf16)}), false);
  expect_values(captured, {0.1, 0.2, 0.3});
  CHECK(table == std::vector{0.1, 0.2, 0.3});
}

}  // namespace
}  // namespace backreel::testing
