#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

template <class... Arguments>
struct Op {
  const char* name;
  Tensor (*function)(std::conditional_t<true, const Tensor&, Arguments>...);
  double (*definition)(Arguments...);
};

// clang-format off
const std::array kUnaryOps = std::to_array<Op<double>>({
    {"negate",  [](const Tensor& x) { return -x; },               [](double x) { return -x; }},
    {"abs",     abs,                                              [](double x) { return std::abs(x); }},
    {"square",  square,                                           [](double x) { return x * x; }},
    {"relu",    relu,                                             [](double x) { return std::max(x, 0.0); }},
    {"exp",     exp,                                              [](double x) { return std::exp(x); }},
    {"sin",     sin,                                              [](double x) { return std::sin(x); }},
    {"cos",     cos,                                              [](double x) { return std::cos(x); }},
    {"tanh",    tanh,                                             [](double x) { return std::tanh(x); }},
    {"sigmoid", sigmoid,                                          [](double x) { return 1 / (1 + std::exp(-x)); }},
    {"silu",    silu,                                             [](double x) { return x / (1 + std::exp(-x)); }},
    {"gelu",    gelu,                                             [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }},
    {"sqrt",    [](const Tensor& x) { return sqrt(abs(x)); },     [](double x) { return std::sqrt(std::abs(x)); }},
    {"log",     [](const Tensor& x) { return log(abs(x)); },      [](double x) { return std::log(std::abs(x)); }},
    {"pow",     [](const Tensor& x) { return pow(x, 3); },        [](double x) { return x * x * x; }},
    {"clamp",   [](const Tensor& x) { return clamp(x, -0.5, 1); }, [](double x) { return std::clamp(x, -0.5, 1.0); }},
    {"x + c",   [](const Tensor& x) { return x + 0.3; },          [](double x) { return x + 0.3; }},
    {"c + x",   [](const Tensor& x) { return 0.3 + x; },          [](double x) { return 0.3 + x; }},
    {"x - c",   [](const Tensor& x) { return x - 0.3; },          [](double x) { return x - 0.3; }},
    {"c - x",   [](const Tensor& x) { return 0.3 - x; },          [](double x) { return 0.3 - x; }},
    {"x * c",   [](const Tensor& x) { return x * 0.3; },          [](double x) { return x * 0.3; }},
    {"c * x",   [](const Tensor& x) { return 0.3 * x; },          [](double x) { return 0.3 * x; }},
    {"x / c",   [](const Tensor& x) { return x / 0.3; },          [](double x) { return x / 0.3; }},
    {"c / x",   [](const Tensor& x) { return 0.3 / x; },          [](double x) { return 0.3 / x; }},
});

const std::array kBinaryOps = std::to_array<Op<double, double>>({
    {"add",      operator+, [](double a, double b) { return a + b; }},
    {"subtract", operator-, [](double a, double b) { return a - b; }},
    {"multiply", operator*, [](double a, double b) { return a * b; }},
    {"divide",   operator/, [](double a, double b) { return a / b; }},
    {"maximum",  maximum,   [](double a, double b) { return std::max(a, b); }},
    {"minimum",  minimum,   [](double a, double b) { return std::min(a, b); }},
});
// clang-format on

// From 0.25 to 2 in size, clear of poles and of saturation.
Tensor moderate(const Shape& shape, Device device, DType dtype) {
  const Tensor size = 0.25 + (1.75 * rand(shape, {.device = device}));
  return any_layout(where(normal(shape, device) > 0, size, -size).to(dtype));
}

// Leaves out some leading axes, and shrinks others to 1.
Shape any_broadcastable_to(const Shape& shape) {
  Shape smaller;
  for (auto axis = static_cast<size_t>(any_between(0, std::ssize(shape) / 2)); axis < shape.size(); ++axis) {
    smaller.push_back(any_between(0, 2) == 0 ? 1 : shape[axis]);
  }
  return smaller;
}

DEVICE_TEST("unary ops: values and gradients in every float type") {
  for (const Op<double>& op : kUnaryOps) {
    for (const DType dtype : kFloats) {
      INFO(std::string(op.name), " in ", dtype);
      const Tensor x = moderate({3, 43}, device, dtype);
      std::vector<double> expected = x.to_vector<double>();
      std::ranges::transform(expected, expected.begin(), op.definition);
      expect_rounded(op.function(x), tensor(expected, x.shape()));
      const auto function = [&](const Tensors& in) { return op.function(in[0]); };
      expect_like_cpu(function, {x});
      if (dtype == f64) expect_right_gradients(function, {x.select(0, 0)});
    }
  }
}

DEVICE_TEST("binary ops: any broadcasts, strides and float types") {
  for_each_seed(120, [&] {
    const Op<double, double> op = any_of(kBinaryOps);
    const DType dtype = any_of(kFloats);
    INFO(std::string(op.name), " in ", dtype);
    Shape shape = any_shape(0, 3, 0, 4);
    if (any_bool()) shape.push_back(any_of(std::array{8, 19, 32}));
    const Tensor a = moderate(any_broadcastable_to(shape), device, dtype);
    const Tensor b = moderate(any_broadcastable_to(shape), device, dtype);
    const Tensor out = op.function(a, b);
    std::vector<double> expected = a.expand(out.shape()).to_vector<double>();
    std::ranges::transform(expected, b.expand(out.shape()).to_vector<double>(), expected.begin(),
                           op.definition);
    expect_exact(out, tensor(expected, out.shape()));
    expect_like_cpu([&](const Tensors& in) { return op.function(in[0], in[1]); }, {a.to(f32), b.to(f32)});
  });
}

DEVICE_TEST("binary ops: gradients sum over what was broadcast") {
  for (const Op<double, double>& op : kBinaryOps) {
    for (const DType dtype : kFloats) {
      INFO(std::string(op.name), " in ", dtype);
      expect_right_gradients([&](const Tensors& in) { return op.function(in[0], in[1]); },
                             {moderate({2, 1, 3}, device, dtype), moderate({4, 1}, device, dtype)});
    }
  }
}

DEVICE_TEST("unary ops: 16-bit gradients survive saturation") {
  const Tensor x = leaf(floats({8, 4}, {2}, device, bf16));
  (sigmoid(x.select(0, 0)) + tanh(x.select(0, 1))).backward();
  expect_exact(x.grad(), tensor({0.25, 1.0}) / square(tensor({std::cosh(4.0)})));
}

DEVICE_TEST("elementwise ops: extremes and NaN") {
  const Tensor x = leaf(floats({-1000, 1000}, {2}, device));
  expect_values(sigmoid(x), {0, 1});
  expect_values(silu(x), {0, 1000});
  sum(silu(x) + gelu(x) + sigmoid(x) + tanh(x)).backward();
  expect_values(x.grad(), {0, 2});

  const Tensor nan = floats({kNan, kNan}, {2}, device);
  for (const Tensor& result :
       {relu(nan), clamp(nan, 0, 1), maximum(nan, x), maximum(x, nan), minimum(x, nan)}) {
    expect_values(result, {kNan, kNan});
  }
  const Tensor tied = leaf(x);
  sum(maximum(tied, x.detach())).backward();
  expect_values(tied.grad(), {0.5, 0.5});
}

DEVICE_TEST("elementwise ops: integers are exact, and wrap") {
  for (const DType dtype : kIntegers) {
    const Tensor x = integers({0, 3, 5}, device).to(dtype);
    expect_same_bits(maximum(relu(abs(square(x) * 2 - x)) + 1, x * x),
                     integers({1, 16, 46}, device).to(dtype));
  }
  constexpr int64_t kOdd = (int64_t{1} << 53) + 1;
  CHECK((integers({kOdd}, device) + 2).item<int64_t>() == kOdd + 2);
  const auto rounded = static_cast<double>(kOdd);
  EXPECT_ERROR(integers({kOdd}, device) == rounded, "equal: a number beside i64 must be below 2^53 in size");
  EXPECT_ERROR(integers({0}, device) + rounded, "pass it in a tensor");
  EXPECT_ERROR(full({1}, rounded, {.dtype = i64}), "full: a number beside i64");
  expect_values(integers({kOdd}, device) < kInf, {1});
  expect_values(integers({250}, device).to(u8) + 10, {4});
  expect_values(clamp(integers({-5, 5}, device), 0, kInf), {0, 5});
}

DEVICE_TEST("comparisons: against tensors and numbers") {
  const auto all_six = [](const auto& a, const auto& b) {
    return cat({a == b, a != b, a<b, a <= b, a> b, a >= b}, 0);
  };
  const std::vector<double> expected{0, 1, 0, 1, 0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 1, 0, 1, 1};
  for (const DType dtype : kDTypes) {
    if (dtype == boolean) continue;
    const Tensor x = integers({1, 2, 3}, device).to(dtype);
    const Tensor two = scalar(2, {.dtype = dtype, .device = device});
    CHECK((x == two).dtype() == boolean);
    expect_values(all_six(x, two), expected);
    expect_values(all_six(x, 2.0), expected);
    expect_values(all_six(2.0, integers({3, 2, 1}, device).to(dtype)), expected);
  }
  expect_values(all_six(floats({kNan}, {1}, device), 0.0), {0, 1, 0, 0, 0, 0});
  expect_values(all_six(integers({2}, device), 2.5), {0, 1, 1, 1, 0, 0});
  expect_values(all_six(integers({2}, device).to(u8), -1.0), {0, 1, 0, 0, 1, 1});
}

DEVICE_TEST("where and the boolean operators") {
  const Tensor a = integers({0, 0, 1, 1}, device) > 0;
  const Tensor b = integers({0, 1, 0, 1}, device) > 0;
  expect_values(cat({a & b, a | b, ~a}, 0), {0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 0, 0});
  const Tensor x = floats({kNan, 2, 3, 4}, {4}, device);
  expect_values(where(b, x, -1), {-1, 2, -1, 4});
  expect_values(where(a, 9, x), {kNan, 2, 9, 9});
  for (const DType dtype : kFloats) {
    expect_right_gradients([](const Tensors& in) { return where(in[0], in[1], in[2]); },
                           {b, normal({3, 1}, device, dtype), normal({4}, device, dtype)});
  }
}

DEVICE_TEST("elementwise ops: bad arguments are refused") {
  const Tensor x = normal({2, 3}, device);
  EXPECT_ERROR(x + normal({2}, device), "add: shapes must broadcast, but are [2,3] and [2]");
  EXPECT_ERROR(x * x.to(bf16), "multiply: a and b must have one dtype, but are f32[2,3]");
  EXPECT_ERROR(x < x.to(f64), "less: a and b must have one dtype");
  EXPECT_ERROR(x.to(i32) * 0.5, "multiply: i32 cannot hold 0.5; convert with to() first");
  EXPECT_ERROR(x.to(i32) / 2, "divide: the input must be f16, bf16, f32 or f64");
  EXPECT_ERROR(exp(x > 0), "exp: the input must be f16, bf16, f32 or f64, but is boolean[2,3]");
  EXPECT_ERROR(where(x, x, x), "where: the condition must be boolean");
  EXPECT_ERROR(clamp(x, 1, 0), "clamp: low must be at most high");
}

}  // namespace
}  // namespace backreel::testing
