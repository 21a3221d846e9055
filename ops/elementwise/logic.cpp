#include <backreel/autograd.h>
#include <backreel/elementwise.h>

#include <cmath>

#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/binary_params.h"
#include "ops/elementwise/scalars.h"
#include "ops/reduce/sums.h"

namespace backreel {
namespace {

using namespace detail;

struct Comparison {
  Checks check;
  Relation relation;

  Tensor operator()(const Tensor& a, const Tensor& b) const {
    const Span span(check.op());
    if (are_mixed_scalars(a, b)) return (*this)(promoted(a.detach(), b), promoted(b.detach(), a));
    check.alike("a", a, "b", b);
    notify_scalars(relation);
    Tensor out = allocate(check.broadcast(a.shape(), b.shape()), boolean, a.device());
    map_into(out, Compare{relation, a.dtype()}, a, b);
    return out;
  }

  Tensor operator()(const Tensor& a, double b) const {
    const Span span(check.op());
    check.defined("the input", a);
    check.unrounded(a.dtype(), b);
    // This dtype has no infinity, so a larger number would round to NaN.
    if (a.dtype() == f8e4m3fn && std::abs(b) > 448) return (*this)(dense(a, f32), b);
    if (is_floating_point(a.dtype()) || holds_exactly(a.dtype(), b)) {
      return (*this)(a, filled({}, a.dtype(), a.device(), b));
    }
    // No element equals b, so each is either at most its floor or above it.
    if (const double floor = std::floor(b); holds_exactly(a.dtype(), floor)) {
      const Comparison with_floor{
          check, {.less = relation.less, .equal = relation.less, .greater = relation.greater}};
      return with_floor(a, filled({}, a.dtype(), a.device(), floor));
    }
    const bool beyond_range = b > 0 ? relation.less : relation.greater;
    const bool holds = std::isnan(b) ? relation.unordered : beyond_range;
    return filled(a.shape(), boolean, a.device(), holds ? 1 : 0);
  }
};

constexpr Comparison kEqual{Checks("equal"), {.equal = true}};
constexpr Comparison kNotEqual{Checks("not_equal"), {.less = true, .greater = true, .unordered = true}};
constexpr Comparison kLess{Checks("less"), {.less = true}};
constexpr Comparison kLessEqual{Checks("less_equal"), {.less = true, .equal = true}};
constexpr Comparison kGreater{Checks("greater"), {.greater = true}};
constexpr Comparison kGreaterEqual{Checks("greater_equal"), {.equal = true, .greater = true}};

void check_boolean(const Checks& check, std::string_view role, const Tensor& tensor) {
  check.that(tensor.defined() && tensor.dtype() == boolean, role, " must be boolean, but is ", about(tensor));
}

Tensor choose(const Checks& check, const Tensor& condition, const Tensor& a, const Tensor& b) {
  check_boolean(check, "the condition", condition);
  check.alike("a", a, "b", b);
  check.same_device("the condition", condition, "a", a);
  Tensor out = allocate_like(a, check.broadcast(condition.shape(), check.broadcast(a.shape(), b.shape())));
  map_into(out, Where{a.dtype()}, condition, a, b);
  return out;
}

}  // namespace

Tensor operator==(const Tensor& a, const Tensor& b) { return kEqual(a, b); }
Tensor operator==(const Tensor& a, double b) { return kEqual(a, b); }
Tensor operator==(double a, const Tensor& b) { return kEqual(b, a); }
Tensor operator!=(const Tensor& a, const Tensor& b) { return kNotEqual(a, b); }
Tensor operator!=(const Tensor& a, double b) { return kNotEqual(a, b); }
Tensor operator!=(double a, const Tensor& b) { return kNotEqual(b, a); }
Tensor operator<(const Tensor& a, const Tensor& b) { return kLess(a, b); }
Tensor operator<(const Tensor& a, double b) { return kLess(a, b); }
Tensor operator<(double a, const Tensor& b) { return kGreater(b, a); }
Tensor operator<=(const Tensor& a, const Tensor& b) { return kLessEqual(a, b); }
Tensor operator<=(const Tensor& a, double b) { return kLessEqual(a, b); }
Tensor operator<=(double a, const Tensor& b) { return kGreaterEqual(b, a); }
Tensor operator>(const Tensor& a, const Tensor& b) { return kGreater(a, b); }
Tensor operator>(const Tensor& a, double b) { return kGreater(a, b); }
Tensor operator>(double a, const Tensor& b) { return kLess(b, a); }
Tensor operator>=(const Tensor& a, const Tensor& b) { return kGreaterEqual(a, b); }
Tensor operator>=(const Tensor& a, double b) { return kGreaterEqual(a, b); }
Tensor operator>=(double a, const Tensor& b) { return kLessEqual(b, a); }

Tensor operator~(const Tensor& x) {
  constexpr Checks check("not");
  const Span span(check.op());
  check_boolean(check, "the input", x);
  return x == 0;
}

Tensor operator&(const Tensor& a, const Tensor& b) {
  constexpr Checks check("and");
  const Span span(check.op());
  check_boolean(check, "a", a);
  check_boolean(check, "b", b);
  return choose(check, a, b, a);
}

Tensor operator|(const Tensor& a, const Tensor& b) {
  constexpr Checks check("or");
  const Span span(check.op());
  check_boolean(check, "a", a);
  check_boolean(check, "b", b);
  return choose(check, a, a, b);
}

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  constexpr Checks check("where");
  const Span span(check.op());
  if (are_mixed_scalars(a, b)) return where(condition, promoted(a, b), promoted(b, a));
  const Tensor out = choose(check, condition, a, b);
  const auto backward = [](const BackwardContext& context) -> Tensors {
    const Tensor& took_a = context.saved(0);
    return {
        context.needs(0) ? sum_to(where(took_a, context.grad(), 0), context.shape(0), context.grad_dtype(0))
                         : Tensor{},
        context.needs(1) ? sum_to(where(took_a, 0, context.grad()), context.shape(1), context.grad_dtype(1))
                         : Tensor{}};
  };
  return record("where", {.inputs = {a, b}, .outputs = {out}, .saved = {condition}, .backward = backward})[0];
}

Tensor where(const Tensor& condition, const Tensor& a, double b) {
  const Span span("where");
  return where(condition, a, scalar_like(Checks("where"), a, b));
}
Tensor where(const Tensor& condition, double a, const Tensor& b) {
  const Span span("where");
  return where(condition, scalar_like(Checks("where"), b, a), b);
}

}  // namespace backreel
