#include <cmath>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

struct Format {
  DType dtype;
  int fraction_bits, min_exponent;
  double largest;
};

constexpr std::array kFormats{Format{f8e4m3fn, 3, -6, 448}, Format{f8e5m2, 2, -14, 57344},
                              Format{f16, 10, -14, 65504}, Format{bf16, 7, -126, 0x1.fep127}};

// From the format's definition alone: each value that is not negative, in the order of its bits.
std::vector<double> all_values(const Format& format) {
  std::vector<double> values{0};
  while (values.back() < format.largest) {
    const int exponent = std::max(std::ilogb(values.back()), format.min_exponent);
    values.push_back(values.back() + std::ldexp(1.0, exponent - format.fraction_bits));
  }
  return values;
}

DEVICE_TEST("casts: narrow floats hold every value, and round to nearest even") {
  for (const Format& format : kFormats) {
    CAPTURE(format.dtype);
    const std::vector<double> values = all_values(format);
    std::vector<float> inputs;
    std::vector<double> expected;
    for (size_t i = 0; i + 1 < values.size(); ++i) {
      const auto middle = static_cast<float>((values[i] + values[i + 1]) / 2);
      inputs.insert(inputs.end(), {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, INFINITY),
                                   static_cast<float>(values[i + 1])});
      expected.insert(expected.end(), {values[i], values[i + (i % 2)], values[i + 1], values[i + 1]});
    }
    const Tensor x = tensor(inputs, {.device = device});
    expect_values(x.to(format.dtype), expected);
    expect_values(-(-x).to(format.dtype).to(f64), expected);
  }
}

DEVICE_TEST("casts: overflow, infinity and NaN") {
  const auto cast = [&](const std::vector<double>& values, DType dtype) {
    return floats(values, {std::ssize(values)}, device).to(dtype);
  };
  expect_values(cast({464, 465, -1e9, kInf, kNan}, f8e4m3fn), {448, kNan, kNan, kNan, kNan});
  expect_values(cast({61439, 61440, -1e9, kInf, kNan}, f8e5m2), {57344, kInf, -kInf, kInf, kNan});
  expect_values(cast({65519, 65520, -kInf, kNan}, f16), {65504, kInf, -kInf, kNan});
  expect_values(cast({3.4e38, -kInf, kNan}, bf16), {kInf, -kInf, kNan});
  expect_values(cast({-2.9, 2.9, 1e9, -kInf, kNan}, i8), {-2, 2, 127, -128, 0});
  expect_values(cast({0, -0.0, 0.25, kNan}, boolean), {0, 0, 1, 1});
  for (const Format& format : kFormats) CHECK(std::signbit(cast({-0.0}, format.dtype).item<float>()));
}

CPU_TEST("dtypes: host element types have the standard bits") {
  CHECK(Half(1.5F).bits == 0x3e00);
  CHECK(BFloat16(-2.0F).bits == 0xc000);
  CHECK(Float8E4M3(448.0F).bits == 0x7e);
  CHECK(Float8E5M2(1.0F).bits == 0x3c);
  CHECK(static_cast<float>(*full({1}, 0.375, {.dtype = bf16}).data<BFloat16>()) == 0.375F);
  std::string names;
  for (const DType dtype : kDTypes) names += printed(dtype) + ":" + std::to_string(element_size(dtype)) + " ";
  CHECK(names == "boolean:1 u8:1 i8:1 i16:2 i32:4 i64:8 f8e4m3fn:1 f8e5m2:1 f16:2 bf16:2 f32:4 f64:8 ");
}

DEVICE_TEST("dtypes: f8 is compared but not computed with") {
  const Tensor x = floats({1, 2}, {2}, device, f8e4m3fn);
  expect_values(x > 1, {0, 1});
  expect_values((x < 1000) & (x > -kInf), {1, 1});
  EXPECT_ERROR(x + x, "add: a must be an integer, f16, bf16, f32 or f64, but is f8e4m3fn[2]");
}

}  // namespace
}  // namespace backreel::testing
