#pragma once

#include "ops/common/elementary.h"
#include "ops/moe/routing_params.h"

// What lies between an expert's two GEMMs. A row of the pre-activation is [gate, up], and its activation is
// f(gate) * up. Without a gate it is f of the whole row, as if that were the gate and `up` were 1.
namespace backreel::detail {

enum class ExpertFunction : uint8_t { silu, gelu, squared_relu };

BACKREEL_HOST_DEVICE constexpr bool is_gated(ExpertFunction function) {
  return function != ExpertFunction::squared_relu;
}

// Calls body<function>().
template <class Body>
void visit_function(ExpertFunction function, const Body& body) {
  if (function == ExpertFunction::silu) return body.template operator()<ExpertFunction::silu>();
  if (function == ExpertFunction::gelu) return body.template operator()<ExpertFunction::gelu>();
  body.template operator()<ExpertFunction::squared_relu>();
}

// f and its derivative. A caller that drops the second pays nothing for it.
template <ExpertFunction Function, class W>
BACKREEL_HOST_DEVICE std::pair<W, W> value_and_slope(W x) {
  if constexpr (Function == ExpertFunction::silu) {
    return elementary::silu_and_slope(x);
  } else if constexpr (Function == ExpertFunction::gelu) {
    return {elementary::gelu(x), elementary::gelu_gradient(W{1}, x)};
  } else {
    const W positive = x <= 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  }
}

// Backward, for one element. `product` is that of the token's gradient and `down`, without the slot's weight.
// So a weight of 0 still gets its gradient, and the experts' outputs are not needed.
template <class W>
struct ActivationGradients {
  BACKREEL_HOST_DEVICE ActivationGradients(W product, W weight, std::pair<W, W> at_gate, W up)
      : activation(at_gate.first * up),
        of_gate(weight * product * (up * at_gate.second)),
        of_up(weight * product * at_gate.first),
        weighted(weight * activation) {}

  W activation;  // The weight's gradient is the sum of this times the product.
  W of_gate, of_up;
  W weighted;  // The activation times the weight, from which `down`'s gradient comes.
};

// The matrices here and below are dense, and aligned as for RowParams. Rows of empty slots are not touched.
struct HiddenLayer {
  DType dtype;
  ExpertFunction function;
  int64_t hidden;  // N.

  BACKREEL_HOST_DEVICE int64_t pre_width() const { return is_gated(function) ? 2 * hidden : hidden; }
};

struct ActivateParams {
  HiddenLayer layer;
  Slots slots;
  int64_t count;  // Of slots.
  void* pre;
  void* out;

  void run(Cpu) const;
  void run(Gpu) const;
};

struct ActivateBackwardParams {
  HiddenLayer layer;
  Slots slots;
  int64_t count;
  const void* pre;
  const void* products;
  // Each may be null. `grad_pre` may be `pre`.
  void *grad_pre, *weighted, *grad_weights;
  DType grad_weights_dtype;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
