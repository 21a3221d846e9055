#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/map_params.h"
#include "core/kernels/visit_dtype.h"

// The elementwise functors that tensors and the tape need, below any op.
namespace backreel::detail {

struct Cast {
  DType to, from;

  template <class To, class From>
  struct Function {
    BACKREEL_HOST_DEVICE To operator()(From value) const { return convert<To>(value); }
  };

  void visit(const auto& body) const {
    if (to == from) return visit_bits(to, [&]<class Bits>() { body(Function<Bits, Bits>{}); });
    visit_any(to, [&]<class To>() { visit_any(from, [&]<class From>() { body(Function<To, From>{}); }); });
  }
};

struct Fill {
  static constexpr bool kKeepsBits = true;

  DType dtype;
  double value;

  template <class T>
  struct Function {
    T value;
    BACKREEL_HOST_DEVICE T operator()() const { return value; }
  };

  void visit(const auto& body) const {
    visit_any(dtype, [&]<class T>() { body(Function<T>{convert<T>(value)}); });
  }
};

struct AddFloats {
  DType dtype;

  template <class T>
  struct Function {
    BACKREEL_HOST_DEVICE T operator()(T a, T b) const { return convert<T>(widen(a) + widen(b)); }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Function<T>{}); });
  }
};

// Updates an f32 accumulator from a 16-bit float: adds it, or takes it where the accumulator is stale.
struct UpdateWideSum {
  static constexpr bool kKeepsBits = true;

  enum class By { adding, refreshing };
  By by;
  DType dtype;

  template <By Chosen, class T>
  struct Function {
    BACKREEL_HOST_DEVICE float operator()(float sum, T value) const {
      return Chosen == By::adding ? sum + widen(value) : unless_stale(sum, value);
    }
  };

  void visit(const auto& body) const {
    visit_among<BFloat16, Half>(dtype, [&]<class T>() {
      by == By::adding ? body(Function<By::adding, T>{}) : body(Function<By::refreshing, T>{});
    });
  }
};

}  // namespace backreel::detail
