#pragma once

#include "core/kernels/visit_dtype.h"
#include "ops/common/chain_rule.h"
#include "ops/elementwise/unary_functions.h"

namespace backreel::detail {

struct UnaryValue {
  unary::UnaryFunction function;
  DType dtype;

  template <class F, class T>
  struct Apply {
    F function;
    BACKREEL_HOST_DEVICE T operator()(T x) const { return convert<T>(function.value(widen(x))); }
  };

  void visit(const auto& body) const {
    const auto on_function = [&]<class F>(const F& chosen) {
      const auto on_type = [&]<class T>() { body(Apply<F, T>{chosen}); };
      if constexpr (F::kTakes == unary::Takes::numbers) {
        visit_number(dtype, on_type);
      } else {
        visit_float(dtype, on_type);
      }
    };
    std::visit(on_function, function);
  }
};

// Its inputs are the output's gradient, then the saved tensor if the function has one.
struct UnaryGradient {
  unary::UnaryFunction function;
  DType dtype;

  template <class F, class T, class... Saved>
  struct Apply {
    F function;
    BACKREEL_HOST_DEVICE T operator()(T grad, Saved... saved) const {
      return convert<T>(unless_zero(widen(grad), function.gradient(widen(grad), widen(saved)...)));
    }
  };

  void visit(const auto& body) const {
    const auto on_function = [&]<class F>(const F& chosen) {
      visit_float(dtype, [&]<class T>() {
        using Chosen = std::conditional_t<F::kSaves == unary::Saves::nothing, Apply<F, T>, Apply<F, T, T>>;
        body(Chosen{chosen});
      });
    };
    std::visit(on_function, function);
  }
};

}  // namespace backreel::detail
