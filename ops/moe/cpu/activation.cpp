#include <algorithm>
#include <array>
#include <numeric>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/moe/activation_params.h"

// A task takes a range of slots.
namespace backreel::detail {
namespace {

// Calls body<T, Function>(slot, row) for each slot that is not empty.
template <class Body>
void for_each_slot(const HiddenLayer& layer, const Slots& slots, int64_t count, const Body& body) {
  visit_float(layer.dtype, [&]<class T>() {
    visit_function(layer.function, [&]<ExpertFunction Function>() {
      cpu::parallel_for(count, cpu::grain_for(layer.hidden), [&](int64_t begin, int64_t end) {
        cpu::vectorised<cpu::kIsF32<Wide<T>>>([=] {
          for (int64_t slot = begin; slot < end; ++slot) {
            if (slots.row_of[slot] >= 0) body.template operator()<T, Function>(slot, slots.row_of[slot]);
          }
        });
      });
    });
  });
}

template <class T, ExpertFunction Function>
void activate(const ActivateParams& params, int64_t row) {
  const int64_t hidden = params.layer.hidden;
  const T* gate = static_cast<const T*>(params.pre) + (row * params.layer.pre_width());
  T* out = static_cast<T*>(params.out) + (row * hidden);
  BACKREEL_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < hidden; ++i) {
    const Wide<T> up = is_gated(Function) ? widen(gate[hidden + i]) : 1;
    out[i] = convert<T>(value_and_slope<Function>(widen(gate[i])).first * up);
  }
}

// It works in blocks, whose results wait on the stack. That leaves the loop without a branch for each output,
// and lets the outputs overwrite the inputs.
template <class T, ExpertFunction Function>
void differentiate(const ActivateBackwardParams& params, int64_t slot, int64_t row) {
  constexpr int64_t kBlock = 256;
  using W = Wide<T>;
  const int64_t hidden = params.layer.hidden;
  const W weight = params.slots.weight<T>(slot);
  std::array<T, kBlock> of_gate;
  std::array<T, kBlock> of_up;
  std::array<T, kBlock> weighted;
  std::array<W, kBlock> of_weight{};
  for (int64_t first = 0; first < hidden; first += kBlock) {
    const int64_t length = std::min(kBlock, hidden - first);
    const int64_t in_pre = (row * params.layer.pre_width()) + first;
    const T* gate = static_cast<const T*>(params.pre) + in_pre;
    const T* products = static_cast<const T*>(params.products) + (row * hidden) + first;
    for (int64_t i = 0; i < length; ++i) {
      const ActivationGradients<W> grads(widen(products[i]), weight,
                                         value_and_slope<Function>(widen(gate[i])),
                                         is_gated(Function) ? widen(gate[hidden + i]) : 1);
      of_gate[i] = convert<T>(grads.of_gate);
      of_up[i] = convert<T>(grads.of_up);
      weighted[i] = convert<T>(grads.weighted);
      of_weight[i] += widen(products[i]) * grads.activation;
    }
    const auto store = [length](const std::array<T, kBlock>& block, void* matrix, int64_t offset) {
      if (matrix != nullptr) std::copy_n(block.begin(), length, static_cast<T*>(matrix) + offset);
    };
    store(of_gate, params.grad_pre, in_pre);
    if (is_gated(Function)) store(of_up, params.grad_pre, in_pre + hidden);
    store(weighted, params.weighted, (row * hidden) + first);
  }
  if (params.grad_weights == nullptr) return;
  store_float(params.grad_weights_dtype, params.grad_weights, slot,
              std::accumulate(of_weight.begin(), of_weight.end(), 0.0));
}

}  // namespace

void ActivateParams::run(Cpu /*cpu*/) const {
  for_each_slot(layer, slots, count,
                [params = *this]<class T, ExpertFunction Function>(int64_t, int64_t row) {
                  activate<T, Function>(params, row);
                });
}

void ActivateBackwardParams::run(Cpu /*cpu*/) const {
  for (int64_t slot = 0; grad_weights != nullptr && slot < count; ++slot) {
    if (slots.row_of[slot] < 0) store_float(grad_weights_dtype, grad_weights, slot, 0.0);
  }
  for_each_slot(layer, slots, count,
                [params = *this]<class T, ExpertFunction Function>(int64_t slot, int64_t row) {
                  differentiate<T, Function>(params, slot, row);
                });
}

}  // namespace backreel::detail
