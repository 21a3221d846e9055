#include <backreel/autograd.h>
#include <backreel/elementwise.h>

#include <cmath>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "autograd/record_one.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/unary_params.h"

namespace backreel {
namespace {

using namespace detail;
using namespace detail::unary;

Tensor unary_op(const char* op, const UnaryFunction& function, const Tensor& x) {
  const Checks check(op);
  const Span span(op);
  const auto traits_of = []<class F>(const F& chosen) {
    if constexpr (!std::is_empty_v<F>) notify_scalars(chosen);
    return std::pair{F::kTakes, F::kSaves};
  };
  const auto [takes, saves] = std::visit(traits_of, function);
  takes == Takes::numbers ? check.numeric("the input", x) : check.floating("the input", x);
  Tensor y = allocate_like(x, x.shape());
  map_into(y, UnaryValue{function, x.dtype()}, x);
  if (!is_tracked(x)) return y;

  const auto backward = [function](const BackwardContext& context) -> Tensors {
    const Tensor& grad = context.grad();
    const Tensor& saved = context.saved(0);
    const UnaryGradient gradient{function, grad.dtype()};
    const Tensor dx = reuse_or_allocate(grad);
    saved.defined() ? map_into(dx, gradient, grad, saved) : map_into(dx, gradient, grad);
    return {dx};
  };
  Tensor saved;
  if (saves != Saves::nothing) saved = saves == Saves::input ? x : y;
  return record_one(op, {x}, std::move(y), {saved}, backward);
}

// For a function with a scalar operand, which an integer dtype must hold exactly.
Tensor scalar_op(const char* op, double operand, const UnaryFunction& function, const Tensor& x) {
  const Checks check(op);
  check.numeric("the input", x);
  check.holds(x.dtype(), operand);
  return unary_op(op, function, x);
}

}  // namespace

Tensor operator-(const Tensor& x) { return unary_op("negate", Negate{}, x); }
Tensor abs(const Tensor& x) { return unary_op("abs", Abs{}, x); }
Tensor square(const Tensor& x) { return unary_op("square", Square{}, x); }
Tensor sqrt(const Tensor& x) { return unary_op("sqrt", Sqrt{}, x); }
Tensor rsqrt(const Tensor& x) { return unary_op("rsqrt", Rsqrt{}, x); }
Tensor exp(const Tensor& x) { return unary_op("exp", Exp{}, x); }
Tensor log(const Tensor& x) { return unary_op("log", Log{}, x); }
Tensor sin(const Tensor& x) { return unary_op("sin", Sin{}, x); }
Tensor cos(const Tensor& x) { return unary_op("cos", Cos{}, x); }
Tensor tanh(const Tensor& x) { return unary_op("tanh", Tanh{}, x); }
Tensor sigmoid(const Tensor& x) { return unary_op("sigmoid", Sigmoid{}, x); }
Tensor relu(const Tensor& x) { return unary_op("relu", Relu{}, x); }
Tensor silu(const Tensor& x) { return unary_op("silu", Silu{}, x); }
Tensor gelu(const Tensor& x) { return unary_op("gelu", Gelu{}, x); }
Tensor gelu_tanh(const Tensor& x) { return unary_op("gelu_tanh", GeluTanh{}, x); }
Tensor qualified::softplus(const Tensor& x) { return unary_op("softplus", Softplus{}, x); }
Tensor pow(const Tensor& x, double exponent) { return unary_op("pow", Power{{}, exponent}, x); }

Tensor pow(double base, const Tensor& exponent) {
  constexpr Checks check("pow");
  const Span span(check.op());
  check.floating("the exponent", exponent);
  const Exponential function{{}, base, std::log2(base)};
  if (std::isnormal(function.log2_base)) return unary_op(check.op(), function, exponent);
  return unary_op(check.op(), function, exponent.to(f64)).to(exponent.dtype());
}

Tensor squared_relu(const Tensor& x) {
  constexpr Checks check("squared_relu");
  const Span span(check.op());
  check.floating("the input", x);
  // The fused gradient is computed from the square, which can overflow or underflow f16.
  return x.dtype() == f16 ? square(relu(x)) : unary_op(check.op(), SquaredRelu{}, x);
}

Tensor clamp(const Tensor& x, double low, double high) {
  constexpr Checks check("clamp");
  check.numeric("the input", x);
  check.that(low <= high, "low must be at most high, but they are ", low, " and ", high);
  if (!std::isinf(low) || low > 0) check.holds(x.dtype(), low);
  if (!std::isinf(high) || high < 0) check.holds(x.dtype(), high);
  return unary_op(check.op(), Clamp{{}, low, high}, x);
}

Tensor operator+(const Tensor& a, double b) { return scalar_op("add", b, ScaleAndShift{{}, 1, b}, a); }
Tensor operator+(double a, const Tensor& b) { return b + a; }
Tensor operator-(const Tensor& a, double b) { return scalar_op("subtract", b, ScaleAndShift{{}, 1, -b}, a); }
Tensor operator-(double a, const Tensor& b) { return scalar_op("subtract", a, ScaleAndShift{{}, -1, a}, b); }
Tensor operator*(const Tensor& a, double b) { return scalar_op("multiply", b, ScaleAndShift{{}, b}, a); }
Tensor operator*(double a, const Tensor& b) { return b * a; }
Tensor operator/(const Tensor& a, double b) { return unary_op("divide", DivideBy{{}, b}, a); }
Tensor operator/(double a, const Tensor& b) { return unary_op("divide", DivideInto{{}, a}, b); }

}  // namespace backreel
