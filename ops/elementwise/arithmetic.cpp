#include <backreel/autograd.h>
#include <backreel/elementwise.h>

#include <array>
#include <numeric>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "autograd/record_one.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/rows.h"
#include "ops/elementwise/binary_params.h"
#include "ops/elementwise/multiply_params.h"
#include "ops/elementwise/scalars.h"
#include "ops/elementwise/scaled_gradient.h"
#include "ops/reduce/sums.h"

namespace backreel {
namespace {

using namespace detail;
using Op = Arithmetic::Op;
using By = ScaleGradient::By;

// One operand's gradient before the broadcast axes are summed, from the output's and the saved operands.
using Partial = Tensor (*)(const Tensor& grad, const Tensor& a, const Tensor& b);

struct Gradients {
  Partial of_a, of_b;
  // Only those that a needed gradient reads.
  Tensor saved_a = {}, saved_b = {};
};

Tensor evaluate(const Checks& check, Op op, const Tensor& a, const Tensor& b) {
  op == Op::divide ? check.floating("a", a) : check.numeric("a", a);
  check.alike("a", a, "b", b);
  Tensor out = allocate_like(a, check.broadcast(a.shape(), b.shape()));
  map_into(out, Arithmetic{op, a.dtype()}, a, b);
  return out;
}

Tensor arithmetic(const char* name, Op op, const Tensor& a, const Tensor& b, const Gradients& gradients) {
  const Span span(name);
  Tensor out = evaluate(Checks(name), op, a, b);
  if (!is_tracked(a) && !is_tracked(b)) return out;

  const auto backward = [partials =
                             std::array{gradients.of_a, gradients.of_b}](const BackwardContext& context) {
    Tensors grads(2);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!context.needs(i)) continue;
      grads[i] = sum_to(partials[i](context.grad(), context.saved(0), context.saved(1)), context.shape(i),
                        context.grad_dtype(i));
    }
    return grads;
  };
  return record_one(name, {a, b}, std::move(out), {gradients.saved_a, gradients.saved_b}, backward);
}

Tensor gradient_of_factor(const BackwardContext& context, size_t input) {
  const Tensor& grad = context.grad();
  const Tensor& other = context.saved(1 - input);
  const Shape& shape = context.shape(input);
  const Tensor accumulated = shape == grad.shape() ? take_accumulated_grad(context, input) : Tensor{};
  Tensor out = reuse_or_allocate(accumulated.defined() ? accumulated : grad);
  if (accumulated.defined()) {
    map_into(out, AddScaledGradient{grad.dtype()}, accumulated, grad, other);
    return out;
  }
  map_into(out, ScaleGradient{By::factor, grad.dtype()}, grad, other);
  return sum_to(out, shape, context.grad_dtype(input));
}

// Both gradients in one launch, with the same bits. Empty unless the elements split into rows of whole packs.
Tensors gradients_of_both_factors(const BackwardContext& context) {
  const Tensor& grad = context.grad();
  const auto fusable = [&grad](const Tensor& tensor) {
    return tensor.defined() && tensor.shape() == grad.shape() && is_aligned(tensor);
  };
  const int64_t width = std::gcd(grad.numel(), 1024);
  if (width < 8 || !fusable(grad) || !fusable(context.saved(0)) || !fusable(context.saved(1))) return {};

  Tensors grads(2);
  std::array<Tensor, 2> accumulated;
  const auto side = [&](size_t input) -> MultiplyGradients::Side {
    accumulated[input] = aligned(take_accumulated_grad(context, input));
    const bool adds = accumulated[input].defined();
    grads[input] = adds || input == 0 ? reuse_or_allocate(adds ? accumulated[input] : grad)
                                      : allocate_like(grad, grad.shape());
    return {context.saved(1 - input).raw_data(), data_or_null(accumulated[input]), grads[input].raw_data()};
  };
  const MultiplyGradients::Side second = side(1);
  for_each_row(grad.device(), grad.numel() / width, width,
               MultiplyGradients{grad.dtype(), grad.raw_data(), side(0), second});
  return grads;
}

Tensors multiply_backward(const BackwardContext& context) {
  if (Tensors both = gradients_of_both_factors(context); !both.empty()) return both;
  Tensors grads(2);
  if (context.needs(1)) {
    // A second handle keeps b's gradient from overwriting the output's, which a's still has to read.
    const Tensor still_needed = context.needs(0) ? context.grad() : Tensor{};
    grads[1] = gradient_of_factor(context, 1);
  }
  if (context.needs(0)) grads[0] = gradient_of_factor(context, 0);
  return grads;
}

Tensor unchanged(const Tensor& grad, const Tensor& /*a*/, const Tensor& /*b*/) { return grad; }
Tensor negated(const Tensor& grad, const Tensor& /*a*/, const Tensor& /*b*/) { return -grad; }
Tensor over_b(const Tensor& grad, const Tensor& /*a*/, const Tensor& b) {
  return scaled_gradient(grad, By::divisor, b);
}

// Widened, since a / b^2 can overflow f16 where the gradient does not.
Tensor of_divisor(const Tensor& grad, const Tensor& a, const Tensor& b) {
  const DType wide = wide_dtype(grad.dtype());
  const Tensor divisor = b.to(wide);
  return scaled_gradient(-grad.to(wide), By::factor, a.to(wide) / divisor / divisor).to(grad.dtype());
}

Tensor unless_a_is_less(const Tensor& grad, const Tensor& a, const Tensor& b) {
  return where(a < b, 0, where(a == b, grad / 2, grad));
}
Tensor unless_b_is_less(const Tensor& grad, const Tensor& a, const Tensor& b) {
  return unless_a_is_less(grad, b, a);  // NOLINT(readability-suspicious-call-argument)
}

}  // namespace

Tensor operator+(const Tensor& a, const Tensor& b) {
  if (are_mixed_scalars(a, b)) return promoted(a, b) + promoted(b, a);
  return arithmetic("add", Op::add, a, b, {unchanged, unchanged});
}

Tensor operator-(const Tensor& a, const Tensor& b) {
  if (are_mixed_scalars(a, b)) return promoted(a, b) - promoted(b, a);
  return arithmetic("subtract", Op::subtract, a, b, {unchanged, negated});
}

Tensor operator*(const Tensor& a, const Tensor& b) {
  if (are_mixed_scalars(a, b)) return promoted(a, b) * promoted(b, a);
  constexpr Checks check("multiply");
  const Span span(check.op());
  return record_one(check.op(), {a, b}, evaluate(check, Op::multiply, a, b), {keep_for(b, a), keep_for(a, b)},
                    multiply_backward);
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  if (are_mixed_scalars(a, b)) return promoted(a, b) / promoted(b, a);
  return arithmetic("divide", Op::divide, a, b, {over_b, of_divisor, keep_for(b, a), b});
}

Tensor maximum(const Tensor& a, const Tensor& b) {
  if (are_mixed_scalars(a, b)) return maximum(promoted(a, b), promoted(b, a));
  return arithmetic("maximum", Op::maximum, a, b, {unless_a_is_less, unless_b_is_less, a, b});
}

Tensor minimum(const Tensor& a, const Tensor& b) {
  if (are_mixed_scalars(a, b)) return minimum(promoted(a, b), promoted(b, a));
  return arithmetic("minimum", Op::minimum, a, b, {unless_b_is_less, unless_a_is_less, a, b});
}

Tensor maximum(const Tensor& a, double b) {
  const Span span("maximum");
  return maximum(a, scalar_like(Checks("maximum"), a, b));
}

Tensor minimum(const Tensor& a, double b) {
  const Span span("minimum");
  return minimum(a, scalar_like(Checks("minimum"), a, b));
}

}  // namespace backreel
