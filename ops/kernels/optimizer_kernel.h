#pragma once

#include <cmath>

#include "convert.h"
#include "for_each_kernel.h"
#include "visit_dtype.h"

namespace backreel::detail {

// Applies an update rule to each element of one dense parameter. A rule is called as
// rule(element index, weight, gradient) on widened values, and returns the new weight.
template <class Rule>
struct Update {
  DType dtype, grad_dtype;
  void* parameter;
  const void* grad;
  float* master;  // For a 16-bit parameter, in which a small step would round to nothing.
  Rule rule;

  template <class T, class Grad>
  struct Function;
  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() {
      grad_dtype == dtype ? body(Function<T, T>{*this}) : body(Function<T, Wide<T>>{*this});
    });
  }
};

template <class Rule>
template <class T, class Grad>
struct Update<Rule>::Function : Update {
  BACKREEL_HOST_DEVICE void operator()(int64_t i) const {
    T& stored = static_cast<T*>(this->parameter)[i];
    Wide<T> weight = widen(stored);
    if constexpr (NarrowFloat<T>) {
      // A master that no longer rounds to its parameter is stale: the parameter was written from outside.
      if (convert<T>(this->master[i]).bits == stored.bits) weight = this->master[i];
    }
    weight = this->rule(i, weight, widen(static_cast<const Grad*>(this->grad)[i]));
    if constexpr (NarrowFloat<T>) this->master[i] = weight;
    stored = convert<T>(weight);
  }
};

struct SgdRule {
  double lr, momentum, weight_decay;
  void* velocity;  // Widened; null without momentum.

  template <class W>
  BACKREEL_HOST_DEVICE W operator()(int64_t i, W weight, W grad) const {
    W direction = weight_decay == 0 ? grad : grad + (W(weight_decay) * weight);
    if (velocity != nullptr) {
      W& running = static_cast<W*>(velocity)[i];
      direction = running = (W(momentum) * running) + direction;
    }
    return weight - (W(lr) * direction);
  }
};

struct AdamWRule {
  double beta1, beta2, eps;
  double decay_factor;       // 1 - lr * weight_decay
  double step_size;          // lr / (1 - beta1^step)
  double root_of_unbiasing;  // 1 / sqrt(1 - beta2^step)
  void* mean;                // Both widened.
  void* mean_square;

  template <class W>
  BACKREEL_HOST_DEVICE W operator()(int64_t i, W weight, W grad) const {
    W& first = static_cast<W*>(mean)[i];
    W& second = static_cast<W*>(mean_square)[i];
    first = (W(beta1) * first) + (W(1 - beta1) * grad);
    second = (W(beta2) * second) + (W(1 - beta2) * grad * grad);
    return (weight * W(decay_factor)) -
           (W(step_size) * first / ((std::sqrt(second) * W(root_of_unbiasing)) + W(eps)));
  }
};

}  // namespace backreel::detail
