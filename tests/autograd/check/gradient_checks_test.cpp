// Each checker must pass a right op and fail a planted fault.
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Tensor group_sizes() { return tensor({3, 1, 4, 2}); }

// An identity on b, whose gradient for one group is 5% too large where `is_faulty`.
Tensor skewing_one_group(const Tensor& b, bool is_faulty) {
  return record("skew", {b}, b, [is_faulty](const Tensor& grad) {
    const Tensor skewed = grad.clone();
    if (is_faulty) skewed.select(0, 2).copy_(grad.select(0, 2) * 1.05);
    return Tensors{skewed};
  });
}

Tensor shift_from_cache(const Tensor& x, const Tensor& cache) {
  return token_shift_cached(x, {.cache = cache}).y;
}

Tensors gmm_inputs(Device device, DType dtype) {
  return {normal({10, 6}, device, dtype), normal({4, 6, 5}, device, dtype)};
}

Tensors shift_inputs(Device device, DType dtype) {
  return {normal({2, 3, 4}, device, dtype), normal({2, 4}, device, dtype)};
}

std::vector<std::string> failed_rows(const CheckReport& report) {
  std::vector<std::string> names;
  for (const CheckReport::Row& row : report.rows()) {
    if (row.mismatches > 0) names.push_back(row.name);
  }
  CHECK(report.passed() == names.empty());
  return names;
}

void expect_only_second_gradient_fails(const CheckReport& report) {
  INFO(printed(report));
  CHECK(failed_rows(report) == std::vector<std::string>{"grad of input 1"});
}

DEVICE_TEST("gradcheck: finds a gradient that is 5% off in one group") {
  const auto gemm = [](bool is_faulty) {
    return [is_faulty](const Tensors& in) {
      return gmm(in[0], skewing_one_group(in[1], is_faulty), group_sizes());
    };
  };
  CHECK(gradcheck(gemm(false), gmm_inputs(device, bf16)).passed());
  expect_only_second_gradient_fails(gradcheck(gemm(true), gmm_inputs(device, bf16)));
}

DEVICE_TEST("gradcheck: finds a cache gradient left out") {
  const Tensors inputs = shift_inputs(device, f32);
  CHECK(gradcheck([](const Tensors& in) { return shift_from_cache(in[0], in[1]); }, inputs).passed());
  expect_only_second_gradient_fails(
      gradcheck([](const Tensors& in) { return shift_from_cache(in[0], in[1].detach()); }, inputs));
}

DEVICE_TEST("gradcheck: accepts a kink, but not NaN or a result that is cut off") {
  const Tensors inputs{floats({-1, 0, 1}, {3}, device)};
  CHECK(gradcheck([](const Tensors& in) { return relu(in[0]); }, inputs).passed());
  CHECK_FALSE(gradcheck([](const Tensors& in) { return sqrt(in[0]); }, inputs).passed());
  CHECK_FALSE(gradcheck([](const Tensors& in) { return in[0].detach() * 2; }, inputs).passed());
}

// The faults stay off in f64, as a fault in a 16-bit or GPU kernel would.
DEVICE_TEST("compare_with_cpu: finds planted faults in every narrower float type") {
  for (const DType dtype : {f16, bf16, f32}) {
    CAPTURE(dtype);
    const auto gemm = [](const Tensors& in) { return gmm(in[0], in[1], group_sizes()); };
    const auto skewed = [](const Tensors& in) {
      return gmm(in[0], skewing_one_group(in[1], in[1].dtype() != f64), group_sizes());
    };
    const auto forgetful = [](const Tensors& in) {
      return shift_from_cache(in[0], in[1].dtype() == f64 ? in[1] : in[1].detach());
    };
    const auto shifted = [](const Tensors& in) { return in[0] + (in[0].dtype() == f64 ? 0 : 0.1); };
    CHECK(compare_with_cpu(gemm, gmm_inputs(device, dtype)).passed());
    expect_only_second_gradient_fails(compare_with_cpu(skewed, gmm_inputs(device, dtype)));
    expect_only_second_gradient_fails(compare_with_cpu(forgetful, shift_inputs(device, dtype)));
    CHECK(failed_rows(compare_with_cpu(shifted, {normal({50}, device, dtype)})) ==
          std::vector<std::string>{"output"});
  }
}

DEVICE_TEST("compare_with_cpu: finds a fault in a small group beside large ones") {
  for_each_seed(5, [&] {
    const Tensors inputs{normal({514, 16}, device, bf16), normal({3, 16, 16}, device, bf16)};
    for (const bool is_faulty : {false, true}) {
      const auto gemm = [&](const Tensors& in) {
        return gmm(in[0], skewing_one_group(in[1], is_faulty && in[1].dtype() != f64), tensor({256, 256, 2}));
      };
      CHECK(compare_with_cpu(gemm, inputs).passed() == !is_faulty);
    }
  });
}

DEVICE_TEST("gradcheck: does not take a sharp curve for a kink") {
  const auto logarithm = [](double fault) {
    return [fault](const Tensors& in) {
      return record("log", {in[0]}, log(in[0]),
                    [=](const Tensor& dy) { return Tensors{dy / in[0] * fault}; });
    };
  };
  const Tensors inputs{floats({1e-5}, {1}, device, f64)};
  CHECK(gradcheck(logarithm(1), inputs).passed());
  CHECK_FALSE(gradcheck(logarithm(1.02), inputs).passed());
}

DEVICE_TEST("gradcheck: leaves the gradient of a closed-over leaf alone") {
  const Tensor w = leaf(floats({1, 2}, {2}, device, f64));
  sum(w).backward();
  CHECK(gradcheck([&](const Tensors& in) { return in[0] * w; }, {normal({2}, device, f64)}).passed());
  expect_values(w.grad(), {1, 1});
}

DEVICE_TEST("the reference: exposes the same faults through assert_close and error_ratio") {
  const Tensors inputs = gmm_inputs(device, bf16);
  const Tensor b = leaf(inputs[1]);
  const Tensor dy = normal({10, 5}, device, bf16);
  gmm(inputs[0], skewing_one_group(b, true), group_sizes()).backward(dy);
  const Tensor db = reference::gmm_backward(dy, inputs[0], b, group_sizes()).db;
  EXPECT_ERROR(assert_close(b.grad(), db), "at index [2,");
  CHECK(error_ratio(b.grad(), db) > 0.02);

  const Tensor x = leaf(normal({2, 3, 4}, device));
  const Shifted shifted = token_shift_cached(x);
  (sum(shifted.y) + sum(shifted.cache.detach())).backward();
  EXPECT_ERROR(assert_close(x.grad(), reference::token_shift_backward(ones({2, 3, 4}), ones({2, 4})).dx),
               "8 of 24 elements");
}

DEVICE_TEST("both checks: leave inputs, gradients and the generator alone") {
  const Tensors inputs{leaf(floats({1, 2}, {2}, device)), floats({3, 4}, {2}, device),
                       integers({1, 0, 1}, device)};
  const auto noisy = [](const Tensors& in) {
    return index_select(in[0] * in[1], 0, in[2]) *
           rand({3}, {.dtype = in[0].dtype(), .device = in[0].device()});
  };
  manual_seed(3);
  const Tensor next_draw = rand({4});
  manual_seed(3);
  const NoGrad no_grad;
  expect_right_gradients(noisy, inputs);
  CHECK(gradcheck(noisy, inputs).rows().size() == 1);
  expect_same_bits(rand({4}), next_draw);
  expect_values(inputs[0], {1, 2});
  CHECK_FALSE(inputs[0].grad().defined());
}

DEVICE_TEST("both checks: explain a tensor that was closed over, not passed") {
  const Tensor captured = normal({2}, device);
  const auto function = [&](const Tensors& in) { return in[0] * captured; };
  EXPECT_ERROR(gradcheck(function, {captured}), "get every tensor that it uses as an input");
  EXPECT_ERROR(compare_with_cpu(function, {captured}), "get every tensor that it uses as an input");
  EXPECT_ERROR(gradcheck(function, {tensor({1})}), "gradcheck: at least one input must be a float tensor");
}

// x * x, by loops that ignore the strides of whatever is not made contiguous first.
Tensor square_by_pointers(const Tensor& x, bool strided_input_ok, bool strided_grad_ok) {
  const Tensor in = strided_input_ok ? x.detach().contiguous() : x.detach();
  const auto times_input = [in](const Tensor& factor) {
    Tensor out = empty_like(in);
    for (int64_t i = 0; i < in.numel(); ++i) {
      out.data<double>()[i] = in.data<double>()[i] * factor.data<double>()[i];
    }
    return out;
  };
  return record("square", {x}, times_input(in),
                [=](const Tensor& dy) { return 2 * times_input(strided_grad_ok ? dy.contiguous() : dy); });
}

CPU_TEST("gradcheck: fails a kernel that ignores the strides of an input or of the gradient") {
  const auto check = [](const Tensor& x, bool strided_input_ok, bool strided_grad_ok) {
    return gradcheck(
        [=](const Tensors& in) { return square_by_pointers(in[0], strided_input_ok, strided_grad_ok); }, {x});
  };
  const Tensor x = normal({3, 4}, device);
  CHECK(check(x.transpose(0, 1), true, true).passed());
  CHECK(check(x, false, true).passed());
  CHECK_FALSE(check(x.transpose(0, 1), false, true).passed());
  const CheckReport report = check(x, true, false);
  CHECK_FALSE(report.passed());
  REQUIRE(report.rows().size() == 1);
  CHECK(report.rows()[0].name == "grad of input 0, from a strided gradient");
}

CPU_TEST("gradcheck: keeps an input's strides, and says when it is a strided gradient that an op refuses") {
  const Tensor pitched = normal({3, 6}, device).slice(1, 1, 5);
  const auto checks_pitch = [&](const Tensors& in) {
    CHECK(in[0].strides() == pitched.strides());
    return exp(in[0]);
  };
  CHECK(gradcheck(checks_pitch, {pitched}).passed());
  CHECK(gradcheck([](const Tensors& in) { return exp(in[0]); }, {pitched.slice(0, 0, 1).expand({2, 4})})
            .passed());

  const auto refuses = [](const Tensors& in) {
    return record("picky", in, in[0].detach(), [](const Tensor& dy) -> const Tensor& {
      if (!dy.is_contiguous()) throw Error("picky: dy has gaps");
      return dy;  // NOLINT(bugprone-return-const-ref-from-parameter): `record` must take that too.
    });
  };
  EXPECT_ERROR(gradcheck(refuses, {pitched}),
               "on a strided gradient, as sum sends (take contiguous() of it): picky");
}

}  // namespace
}  // namespace backreel::testing
