#include <backreel/autograd.h>
#include <backreel/elementwise.h>

#include "apply.h"
#include "binary_kernel.h"
#include "checks.h"
#include "grad_mode.h"
#include "record_one.h"
#include "span.h"
#include "sum_so_far.h"
#include "sums.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;
using Op = Arithmetic::Op;

// One operand's gradient before the broadcast axes are summed, from the output's and the saved operands.
using Partial = Tensor (*)(const Tensor& grad, const Tensor& a, const Tensor& b);

struct Gradients {
  Partial of_a, of_b;
  // Only those that a needed gradient reads.
  Tensor saved_a = {}, saved_b = {};
};

Tensor arithmetic(const char* name, Op op, const Tensor& a, const Tensor& b, const Gradients& gradients) {
  const Checks check(name);
  const Span span(name);
  op == Op::divide ? check.floating("a", a) : check.numeric("a", a);
  check.alike("a", a, "b", b);
  Tensor out = allocate_like(a, check.broadcast(a.shape(), b.shape()));
  map_into(out, Arithmetic{op, a.dtype()}, a, b);
  if (!is_tracked(a) && !is_tracked(b)) return out;

  const auto backward = [partials =
                             std::array{gradients.of_a, gradients.of_b}](const BackwardContext& context) {
    Tensors grads(2);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!context.needs(i)) continue;
      // While the other partial is still to come, a second handle keeps this one from writing over the
      // gradient.
      const Tensor still_needed = i == 0 && context.needs(1) ? context.grad() : Tensor{};
      grads[i] = sum_to(partials[i](context.grad(), context.saved(0), context.saved(1)), context.shape(i),
                        context.grad_dtype(i));
    }
    return grads;
  };
  return record_one(name, {a, b}, std::move(out), {gradients.saved_a, gradients.saved_b}, backward);
}

Tensor scaled(const Tensor& grad, const Tensor& factor) {
  Tensor product = spare_or_new(grad);
  map_into(product, Arithmetic{Op::multiply, grad.dtype()}, grad, factor);
  return product;
}

Tensor unchanged(const Tensor& grad, const Tensor& /*a*/, const Tensor& /*b*/) { return grad; }
Tensor negated(const Tensor& grad, const Tensor& /*a*/, const Tensor& /*b*/) { return -grad; }
Tensor times_a(const Tensor& grad, const Tensor& a, const Tensor& /*b*/) { return scaled(grad, a); }
Tensor times_b(const Tensor& grad, const Tensor& /*a*/, const Tensor& b) { return scaled(grad, b); }
Tensor over_b(const Tensor& grad, const Tensor& /*a*/, const Tensor& b) { return grad / b; }

// Widened, since a / b^2 can overflow f16 where the gradient does not.
Tensor of_divisor(const Tensor& grad, const Tensor& a, const Tensor& b) {
  const DType wide = wide_dtype(grad.dtype());
  const Tensor divisor = b.to(wide);
  return (-grad.to(wide) * (a.to(wide) / divisor / divisor)).to(grad.dtype());
}

Tensor unless_a_is_less(const Tensor& grad, const Tensor& a, const Tensor& b) {
  return where(a < b, 0, where(a == b, grad / 2, grad));
}
Tensor unless_b_is_less(const Tensor& grad, const Tensor& a, const Tensor& b) {
  return unless_a_is_less(grad, b, a);  // NOLINT(readability-suspicious-call-argument)
}

}  // namespace

Tensor operator+(const Tensor& a, const Tensor& b) {
  return arithmetic("add", Op::add, a, b, {unchanged, unchanged});
}

Tensor operator-(const Tensor& a, const Tensor& b) {
  return arithmetic("subtract", Op::subtract, a, b, {unchanged, negated});
}

Tensor operator*(const Tensor& a, const Tensor& b) {
  return arithmetic("multiply", Op::multiply, a, b, {times_b, times_a, keep_for(b, a), keep_for(a, b)});
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  return arithmetic("divide", Op::divide, a, b, {over_b, of_divisor, keep_for(b, a), b});
}

Tensor maximum(const Tensor& a, const Tensor& b) {
  return arithmetic("maximum", Op::maximum, a, b, {unless_a_is_less, unless_b_is_less, a, b});
}

Tensor minimum(const Tensor& a, const Tensor& b) {
  return arithmetic("minimum", Op::minimum, a, b, {unless_b_is_less, unless_a_is_less, a, b});
}

}  // namespace backreel
