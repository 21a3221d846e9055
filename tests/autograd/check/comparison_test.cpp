#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

bool is_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {}) {
  return !error_from([&] { assert_close(actual, expected, tolerance); }).starts_with("assert_close: ");
}

DEVICE_TEST("assert_close: the default rtol follows the dtype") {
  const auto passes = [&](DType dtype, double actual, double expected) {
    return is_close(floats({actual}, {1}, device, dtype), tensor({expected}), {.atol = 0});
  };
  CHECK(passes(bf16, 130, 128));
  CHECK_FALSE(passes(bf16, 131, 128));
  CHECK(passes(f16, 1025, 1024));
  CHECK_FALSE(passes(f16, 1026, 1024));
  CHECK(passes(f32, 1000001, 1e6));
  CHECK_FALSE(passes(f32, 1000002, 1e6));
  CHECK(passes(f64, 1e8 + 9, 1e8));
  CHECK_FALSE(passes(f64, 1e8 + 11, 1e8));
  CHECK(passes(f8e4m3fn, 16, 16.9));
  CHECK_FALSE(passes(f8e4m3fn, 16, 17.1));
}

CPU_TEST("assert_close: a given atol grows with reduce_dim, whatever the size of the values") {
  CHECK(is_close(scalar(0.9e-4), scalar(0), {.atol = 1e-4}));
  CHECK_FALSE(is_close(scalar(1.1e-4), scalar(0), {.atol = 1e-4}));
  CHECK(is_close(scalar(0.9e-2), scalar(0), {.atol = 1e-4, .reduce_dim = 100}));
  CHECK(is_close(scalar(1031), scalar(1024), {.rtol = 0x1p-10, .atol = 2, .reduce_dim = 3}));
  CHECK_FALSE(is_close(scalar(1031.001), scalar(1024), {.rtol = 0x1p-10, .atol = 2, .reduce_dim = 3}));
  CHECK(is_close(scalar(1.4), scalar(1), {.rtol = 0.5}));
  EXPECT_ERROR(assert_close(scalar(0), scalar(0), {.atol = -1}), "must be 0 or more");
}

CPU_TEST("assert_close: the default is as strict as the dtype, also for long sums of one sign") {
  const Tensor sums = (rand({64}, {.dtype = f64}) * 50) + 8192;
  const Tolerance long_sum{.reduce_dim = 16384};
  CHECK(is_close((sums * (1 + 1e-5)).to(f32), sums, long_sum));
  CHECK_FALSE(is_close((sums * (127.0 / 128)).to(f32), sums, long_sum));
  CHECK_FALSE(is_close(sums.to(bf16).to(f32), sums, long_sum));
  CHECK_FALSE(is_close(tensor({1e6 + 1}), tensor({1e6})));
  CHECK(is_close(tensor({1e6 + 1}), tensor({1e6F})));
  CHECK_FALSE(is_close(tensor({1000.15F}), tensor({1000.0F}), {.rtol = 1e-12}));
}

CPU_TEST("assert_close: a zero takes its allowance from the other values, and alone has none") {
  CHECK(is_close(tensor({1e-7, 1.0}), tensor({0.0, 1.0})));
  CHECK(is_close(zeros({3}), zeros({3})));
  EXPECT_ERROR(assert_close(full({3}, 1e-9), zeros({3})),
               "If they are zero, or left over from far larger terms, give an atol");
}

DEVICE_TEST("assert_close: rounding what is expected hides neither overflow nor underflow") {
  const Tensor huge = floats({1, 1e5}, {2}, device, f64);
  for (const Tolerance& tolerance : {Tolerance{.equal_nan = true}, Tolerance{.atol = 1, .equal_nan = true}}) {
    EXPECT_ERROR(assert_close(huge.to(f16), huge, tolerance), "what is expected overflows f16");
    EXPECT_ERROR(assert_close(huge.to(f8e4m3fn), huge, tolerance), "overflows f8e4m3fn");
    EXPECT_ERROR(assert_close((huge * 1e35).to(f32), huge * 1e35, tolerance), "overflows f32");
  }
  CHECK(is_close(floats({65504}, {1}, device, f16), tensor({65530.0})));

  const Tensor tiny = floats({1e-8, -2e-8}, {2}, device, f64);
  EXPECT_ERROR(assert_close(tiny.to(f16), tiny), "all that is expected underflows f16");
  CHECK(is_close(tiny.to(f16), tiny, {.atol = 0}));
  CHECK(is_close(floats({1, 0}, {2}, device, f16), tensor({1.0, 1e-8})));
}

DEVICE_TEST("assert_close: NaN and infinity") {
  const auto value = [&](double x) { return scalar(x, {.device = device}); };
  CHECK(is_close(value(kInf), value(kInf)));
  CHECK_FALSE(is_close(value(1), value(kInf)));
  CHECK_FALSE(is_close(value(-kInf), value(kInf), {.atol = kInf}));
  CHECK_FALSE(is_close(value(kNan), value(kNan)));
  CHECK(is_close(value(kNan), value(kNan), {.equal_nan = true}));
  CHECK_FALSE(is_close(value(kNan), value(1), {.equal_nan = true}));
}

DEVICE_TEST("assert_close: integers are compared exactly and without narrowing") {
  constexpr int64_t kLarge = int64_t{1} << 53;
  EXPECT_ERROR(assert_close(integers({kLarge}, device), tensor({kLarge + 1})),
               "worst absolute difference 1 at");
  EXPECT_ERROR(assert_close(integers({10, 10}, device).to(u8), tensor({9, 14}).to(u8)),
               "worst absolute difference 4 at index [1] (actual 10, expected 14");
  CHECK_FALSE(is_close(integers({1}, device).to(u8), tensor({257}), {.atol = 1000}));
  CHECK(is_close(integers({1}, device) > 0, tensor({1})));
  EXPECT_ERROR(assert_close(tensor({1}), tensor({1.0})),
               "assert_close: both must be floats or both integers");
  EXPECT_ERROR(assert_close(ones({2}), ones({1, 2})), "assert_close: shapes must be equal");
}

DEVICE_TEST("assert_close: a failure gives the count, the worst elements and the allowance") {
  const std::string message = error_from([&] {
    assert_close(floats({1, 110, 3, 1}, {2, 2}, device), tensor({1.0, 100.0, 3.0, 0.5}, {2, 2}),
                 {.rtol = 0.01, .atol = 0});
  });
  expect_contains(message, "assert_close: 2 of 4 elements");
  expect_contains(
      message,
      "worst absolute difference 10 at index [0,1] (actual 110, expected 100, allowed difference 1)");
  expect_contains(message, "worst relative difference 1 at index [1,1] (actual 1, expected 0.5");
}

DEVICE_TEST("assert_equal: finds one planted element in a strided tensor of many chunks") {
  const Tensor expected = zeros({3, 1100000}, {.dtype = f16});
  const Tensor actual = zeros({1100000, 3}, {.dtype = f16, .device = device}).transpose(0, 1);
  CHECK_NOTHROW(assert_equal(actual, expected));
  actual.select(0, 2).select(0, 1099999).fill_(0x1p-24);
  EXPECT_ERROR(assert_equal(actual, expected), "at index [2,1099999]");
  EXPECT_ERROR(assert_equal(ones({1}), ones({1}, {.dtype = f64})), "assert_equal: dtypes must be equal");
  EXPECT_ERROR(assert_equal(scalar(kNan), scalar(kNan)), "assert_equal: 1 of 1 elements");
  CHECK_NOTHROW(assert_equal(scalar(kNan), scalar(kNan), true));
}

DEVICE_TEST("error_ratio: measures a planted fault") {
  const Tensor expected = normal({1000}, device, f64);
  CHECK(error_ratio(expected, expected) == 0);
  CHECK(error_ratio(expected * 1.05, expected.to(Device::cpu())) == doctest::Approx(0.05));
  CHECK(error_ratio(zeros_like(expected), expected) == doctest::Approx(1));
  for (const double scale : {1e-300, 1e-12, 1e300}) {
    CHECK(error_ratio(expected * (1.05 * scale), expected * scale) == doctest::Approx(0.05));
  }
  CHECK(error_ratio(full({4}, 1e-20), zeros({4})) == kInf);
  CHECK(error_ratio(zeros({4}), zeros({4})) == 0);
  CHECK(error_ratio(tensor({-kInf, 3.0}), tensor({-kInf, 2.0})) == 0.5);
  CHECK_FALSE(error_ratio(scalar(kNan), scalar(1)) < kInf);
}

CPU_TEST("CheckReport: prints a row for each comparison") {
  CheckReport report;
  CHECK_FALSE(report.passed());
  report.add("y", ones({2}), ones({2}));
  CHECK(report.passed());
  report.add("dx", tensor({1.0, 3.0}), tensor({1.0, 1.0}));
  CHECK_FALSE(report.passed());
  CHECK(printed(report) ==
        "tensor  shape  max abs error  error ratio  mismatches  result\n"
        "y       [2]    0.00e+00       0.00e+00     0           ok\n"
        "dx      [2]    2.00e+00       1.41e+00     1           FAILED\n");
}

CPU_TEST("CheckReport: does not say ok of nothing, or of what only a wide tolerance passes") {
  CheckReport report;
  report.add("none", ones({0, 2}), ones({0, 2}));
  CHECK_FALSE(report.passed());
  report.add("zeros", zeros({2}), ones({2}), {.atol = 1});
  CHECK(report.passed());
  expect_contains(printed(report), "0           empty\n");
  expect_contains(printed(report), "0           allowed, but far off\n");
  const auto twice = [](const Tensors& in) { return in[0] * 2; };
  CHECK_FALSE(gradcheck(twice, {ones({0})}).passed());
  CHECK_FALSE(compare_with_cpu(twice, {ones({0})}).passed());
}

}  // namespace
}  // namespace backreel::testing
