#pragma once

#include <array>
#include <cmath>

#include "convert.h"
#include "range.h"

namespace backreel::detail {

// One dense parameter's step. A rule is called as rule(weight, gradient, averages...) on widened values,
// updates the running averages, and returns the new weight.
template <class Rule>
struct Update {
  DType dtype, grad_dtype;
  int64_t elements;
  int64_t first_piece;
  void* parameter;
  const void* grad;
  float* master;                  // For a 16-bit parameter, in which a small step would round to nothing.
  std::array<void*, 2> averages;  // Widened; null where the rule keeps fewer.
  Rule rule;

  // Calls body<T, Grad>(). Unlike visit_float, a kernel can call it.
  template <class Body>
  BACKREEL_HOST_DEVICE void visit(const Body& body) const {
    if (dtype == f32) return body.template operator()<float, float>();
    if (dtype == f64) return body.template operator()<double, double>();
    if (grad_dtype == bf16) return body.template operator()<BFloat16, BFloat16>();
    if (grad_dtype == f16) return body.template operator()<Half, Half>();
    dtype == bf16 ? body.template operator()<BFloat16, float>() : body.template operator()<Half, float>();
  }
};

// A master that no longer rounds to its parameter is stale: the parameter was written from outside.
template <NarrowFloat T>
BACKREEL_HOST_DEVICE float current_weight(T stored, float master) {
  return convert<T>(master).bits == stored.bits ? master : widen(stored);
}

// All of a device's parameters in one launch, cut into pieces that are numbered through.
template <class Rule>
struct UpdateKernel {
  static constexpr int64_t kPiece = 4096;

  const Update<Rule>* updates;  // In the device's memory.
  int64_t count, pieces;

  BACKREEL_HOST_DEVICE const Update<Rule>& update_of(int64_t piece) const {
    return updates[partition_point(1, count, [&](int64_t i) { return updates[i].first_piece <= piece; }) - 1];
  }
  static BACKREEL_HOST_DEVICE Range elements_of(const Update<Rule>& update, int64_t piece) {
    const int64_t begin = (piece - update.first_piece) * kPiece;
    return {begin, std::min(begin + kPiece, int64_t{update.elements})};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

struct SgdRule {
  double lr, momentum, weight_decay;

  template <class W>
  BACKREEL_HOST_DEVICE W operator()(W weight, W grad, W& velocity, W& /*unused*/) const {
    const W direction = weight_decay == 0 ? grad : grad + (W(weight_decay) * weight);
    velocity = momentum == 0 ? direction : (W(momentum) * velocity) + direction;
    return weight - (W(lr) * velocity);
  }
};

struct AdamWRule {
  double beta1, beta2, eps;
  double decay_factor;       // 1 - lr * weight_decay
  double step_size;          // lr / (1 - beta1^step)
  double root_of_unbiasing;  // 1 / sqrt(1 - beta2^step)

  template <class W>
  BACKREEL_HOST_DEVICE W operator()(W weight, W grad, W& mean, W& mean_square) const {
    mean = (W(beta1) * mean) + (W(1 - beta1) * grad);
    mean_square = (W(beta2) * mean_square) + (W(1 - beta2) * grad * grad);
    return (weight * W(decay_factor)) -
           (W(step_size) * mean / ((std::sqrt(mean_square) * W(root_of_unbiasing)) + W(eps)));
  }
};

}  // namespace backreel::detail
