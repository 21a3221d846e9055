#pragma once

#include <array>
#include <cmath>

#include "core/kernels/convert.h"
#include "core/kernels/fault.h"
#include "ops/optim/clipping_params.h"
#include "ops/optim/tensor_list.h"

// A step is two launches per device. The first looks for a gradient that is not finite or would overflow, and
// the second updates all parameters or none. The host cannot know which, so the device counts the steps.
namespace backreel::detail {

// Clipping's factor. It may be too small for f32, and a GPU multiplies slowly in f64, so f32 has it in two.
class GradientScale {
 public:
  BACKREEL_HOST_DEVICE explicit GradientScale(double factor)
      : factor_(factor),
        first_(factor < 0x1p-126 ? 0x1p-126F : 1),
        second_(static_cast<float>(factor < 0x1p-126 ? factor * 0x1p126 : factor)) {}

  BACKREEL_HOST_DEVICE double operator()(double grad) const { return grad * factor_; }
  BACKREEL_HOST_DEVICE float operator()(float grad) const { return grad * first_ * second_; }

 private:
  double factor_;
  float first_, second_;
};

// One dense parameter's step. On widened values, a rule has
//   begin_step(step)                   computes what depends on the step's number, counted from 1;
//   accepts<T>(weight, grad, average)  says whether the element stays finite;
//   accepts_all(sum_of_squares)        says whether the gradients' norm alone proves that of every element;
//   rule(weight, grad, averages...)    updates the running averages, and returns the new weight.
template <class Rule>
struct Update {
  DType dtype, grad_dtype;
  int64_t elements;
  int64_t first_chunk;
  int64_t position;  // Among the optimizer's parameters.
  int64_t* steps;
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

// The position of the first parameter whose gradient is refused.
using BadGradIndex = unsigned long long;  // NOLINT(google-runtime-int): atomicMin takes no other.
constexpr BadGradIndex kNoBadGrad = ~BadGradIndex{0};

// What the check tells the update.
struct Verdict {
  BadGradIndex first_bad_grad = kNoBadGrad;
  GradientScale scale = GradientScale(1);
};

// It also begins each entry's step.
template <class Rule>
struct CheckUpdatesParams : TensorList<Update<Rule>> {
  Verdict* verdict;
  Clipping clipping;  // Its total is null for a step that does not clip.

  BACKREEL_HOST_DEVICE bool clips() const { return clipping.total != nullptr; }
  BACKREEL_HOST_DEVICE bool accepts_all() const {
    return clips() && Rule::accepts_all(clipping.total->plain);
  }
  BACKREEL_HOST_DEVICE GradientScale scale() const { return GradientScale(clips() ? clipping.factor() : 1); }

  BACKREEL_HOST_DEVICE void begin_step(int64_t entry) const {
    Update<Rule>& update = this->entries[entry];
    update.rule.begin_step(*update.steps + 1);
    if (entry > 0 || !clips()) return;
    verdict->scale = scale();
    *clipping.norm = clipping.total->norm();
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

template <class Rule>
struct UpdateParams : TensorList<Update<Rule>> {
  const Verdict* verdict;  // On the CPU the host has already seen that no gradient is bad.
  FaultSink refused;

  void run(Cpu) const;
  void run(Gpu) const;
};

template <class W>
BACKREEL_HOST_DEVICE bool is_finite(W value) {
  return std::abs(value) <= std::numeric_limits<W>::max();
}

struct SgdRule {
  double lr, momentum, weight_decay;

  BACKREEL_HOST_DEVICE void begin_step(int64_t /*step*/) {}

  static BACKREEL_HOST_DEVICE bool accepts_all(double /*sum_of_squares*/) { return false; }

  template <class T, class W>
  BACKREEL_HOST_DEVICE bool accepts(W weight, W grad, W velocity) const {
    const W stored = widen(convert<T>((*this)(weight, grad, velocity, velocity)));
    return is_finite(velocity) && (is_finite(stored) || !is_finite(weight));
  }

  template <class W>
  BACKREEL_HOST_DEVICE W operator()(W weight, W grad, W& velocity, W& /*unused*/) const {
    const W direction = weight_decay == 0 ? grad : grad + (W(weight_decay) * weight);
    velocity = momentum == 0 ? direction : (W(momentum) * velocity) + direction;
    return weight - (W(lr) * velocity);
  }
};

struct AdamWRule {
  double lr, beta1, beta2, eps;
  double decay;  // lr * weight_decay
  double step_size = 0, rsqrt_bias_correction = 0;

  BACKREEL_HOST_DEVICE void begin_step(int64_t step) {
    step_size = lr / (1 - std::pow(beta1, static_cast<double>(step)));
    rsqrt_bias_correction = 1 / std::sqrt(1 - std::pow(beta2, static_cast<double>(step)));
  }

  // An infinite mean square would freeze the weight for good. Otherwise a step is about lr in size.
  template <class T, class W>
  BACKREEL_HOST_DEVICE bool accepts(W /*weight*/, W grad, W /*mean*/) const {
    return is_finite(2 * grad * grad);
  }
  static BACKREEL_HOST_DEVICE bool accepts_all(double sum_of_squares) { return sum_of_squares < 0x1p126; }

  // The decay alone is often below the weight's ulp, so it is added to the update before the rounding.
  template <class W>
  BACKREEL_HOST_DEVICE W operator()(W weight, W grad, W& mean, W& mean_square) const {
    mean = (W(beta1) * mean) + (W(1 - beta1) * grad);
    mean_square = (W(beta2) * mean_square) + (W(1 - beta2) * grad * grad);
    const W denominator = (std::sqrt(mean_square) * W(rsqrt_bias_correction)) + W(eps);
    const W update = W(step_size) * mean / denominator;
    return weight - ((is_finite(weight) ? W(decay) * weight : 0) + (denominator == 0 ? 0 : update));
  }
};

}  // namespace backreel::detail
