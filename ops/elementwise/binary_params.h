#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/chain_rule.h"

namespace backreel::detail {

struct Arithmetic {
  enum class Op { add, subtract, multiply, divide, maximum, minimum };
  Op op;
  DType dtype;

  template <Op Chosen, class T>
  struct Apply {
    BACKREEL_HOST_DEVICE T operator()(T left, T right) const {
      const Wide<T> a = widen(left);
      const Wide<T> b = widen(right);
      if constexpr (Chosen == Op::add) return convert<T>(a + b);
      if constexpr (Chosen == Op::subtract) return convert<T>(a - b);
      if constexpr (Chosen == Op::multiply) return convert<T>(a * b);
      if constexpr (Chosen == Op::divide) return convert<T>(a / b);
      if constexpr (Chosen == Op::maximum) return is_nan(a) || a >= b ? left : right;
      if constexpr (Chosen == Op::minimum) return is_nan(a) || a <= b ? left : right;
    }
  };

  void visit(const auto& body) const {
    if (op == Op::divide) return visit_float(dtype, [&]<class T>() { body(Apply<Op::divide, T>{}); });
    visit_number(dtype, [&]<class T>() {
      if (op == Op::add) body(Apply<Op::add, T>{});
      if (op == Op::subtract) body(Apply<Op::subtract, T>{});
      if (op == Op::multiply) body(Apply<Op::multiply, T>{});
      if (op == Op::maximum) body(Apply<Op::maximum, T>{});
      if (op == Op::minimum) body(Apply<Op::minimum, T>{});
    });
  }
};

// A gradient times a factor, or over a divisor.
struct ScaleGradient {
  enum class By { factor, divisor };
  By by;
  DType dtype;

  template <By Chosen, class T>
  struct Apply {
    BACKREEL_HOST_DEVICE T operator()(T grad, T other) const {
      const Wide<T> g = widen(grad);
      return convert<T>(unless_zero(g, Chosen == By::factor ? g * widen(other) : g / widen(other)));
    }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() {
      by == By::factor ? body(Apply<By::factor, T>{}) : body(Apply<By::divisor, T>{});
    });
  }
};

struct AddScaledGradient {
  DType dtype;

  template <class T>
  struct Apply {
    BACKREEL_HOST_DEVICE T operator()(T addend, T grad, T factor) const {
      return convert<T>(widen(addend) + unless_zero(widen(grad), widen(grad) * widen(factor)));
    }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Apply<T>{}); });
  }
};

// A comparison is the set of orderings for which it is true, so one kernel serves all six.
struct Relation {
  bool less = false, equal = false, greater = false, unordered = false;
};

struct Compare {
  Relation relation;
  DType dtype;

  template <class T>
  struct Apply {
    Relation relation;
    BACKREEL_HOST_DEVICE bool operator()(T left, T right) const {
      const Wide<T> a = widen(left);
      const Wide<T> b = widen(right);
      if (a == b) return relation.equal;
      if (a < b) return relation.less;
      return a > b ? relation.greater : relation.unordered;
    }
  };

  void visit(const auto& body) const {
    visit_any(dtype, [&]<class T>() { body(Apply<T>{relation}); });
  }
};

struct Where {
  static constexpr bool kKeepsBits = true;

  DType dtype;

  template <class Bits>
  struct Apply {
    BACKREEL_HOST_DEVICE Bits operator()(bool condition, Bits a, Bits b) const { return condition ? a : b; }
  };

  void visit(const auto& body) const {
    visit_bits(dtype, [&]<class Bits>() { body(Apply<Bits>{}); });
  }
};

}  // namespace backreel::detail
