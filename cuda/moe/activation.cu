#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/moe/activation_params.h"

// moe's activation as a pass of its own, where the GEMMs cannot fuse it. A warp takes a slot.
namespace backreel::detail {
namespace {

using namespace gpu;

template <class T, int Count, ExpertFunction Function>
__device__ Pack<Wide<T>, Count> load_up(const T* gate, int64_t hidden) {
  Pack<Wide<T>, Count> ones;
#pragma unroll
  for (int i = 0; i < Count; ++i) ones[i] = 1;
  return is_gated(Function) ? load_widened<Count>(gate + hidden) : ones;
}

template <class T, int Count, ExpertFunction Function>
__device__ void on_row(const ActivateParams& params, int64_t /*slot*/, int64_t row) {
  const int64_t hidden = params.layer.hidden;
  for (int64_t column = lane_index() * Count; row >= 0 && column < hidden; column += kWarpThreads * Count) {
    const T* pre = static_cast<const T*>(params.pre) + (row * params.layer.pre_width()) + column;
    const auto gate = load_widened<Count>(pre);
    auto values = load_up<T, Count, Function>(pre, hidden);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] *= value_and_slope<Function>(gate[i]).first;
    store_rounded(static_cast<T*>(params.out) + (row * hidden) + column, values);
  }
}

template <class T, int Count, ExpertFunction Function>
__device__ void on_row(const ActivateBackwardParams& params, int64_t slot, int64_t row) {
  using W = Wide<T>;
  const int64_t hidden = params.layer.hidden;
  const W weight = params.slots.weight<T>(slot);
  W of_weight = 0;
  for (int64_t column = lane_index() * Count; row >= 0 && column < hidden; column += kWarpThreads * Count) {
    const int64_t in_pre = (row * params.layer.pre_width()) + column;
    const int64_t in_products = (row * hidden) + column;
    const T* pre = static_cast<const T*>(params.pre) + in_pre;
    const auto gate = load_widened<Count>(pre);
    const auto up = load_up<T, Count, Function>(pre, hidden);
    const auto products = load_widened<Count>(static_cast<const T*>(params.products) + in_products);
    Pack<W, Count> of_gate, of_up, weighted;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const ActivationGradients<W> grads(products[i], weight, value_and_slope<Function>(gate[i]), up[i]);
      of_gate[i] = grads.of_gate;
      of_up[i] = grads.of_up;
      weighted[i] = grads.weighted;
      of_weight += products[i] * grads.activation;
    }
    if (T* const grad_pre = static_cast<T*>(params.grad_pre)) {
      store_rounded(grad_pre + in_pre, of_gate);
      if constexpr (is_gated(Function)) store_rounded(grad_pre + in_pre + hidden, of_up);
    }
    if (params.weighted != nullptr) store_rounded(static_cast<T*>(params.weighted) + in_products, weighted);
  }
  of_weight = warp_reduce<kWarpThreads>(of_weight, [](W a, W b) { return a + b; });
  if (lane_index() == 0 && params.grad_weights != nullptr) {
    store_float(params.grad_weights_dtype, params.grad_weights, slot, of_weight);
  }
}

template <class T, int Count, ExpertFunction Function, class Params>
struct OnSlot {
  Params params;

  __device__ void operator()(int64_t thread) const {
    const int64_t slot = thread / kWarpThreads;
    on_row<T, Count, Function>(params, slot, params.slots.row_of[slot]);
  }
};

template <class Params>
void launch_warp_per_slot(Gpu device, const Params& params) {
  const HiddenLayer& layer = params.layer;
  const bool has_packs = layer.hidden * element_size(layer.dtype) % kPackBytes == 0;
  visit_vector_width(layer.dtype, has_packs, [&]<class T, int Count>() {
    visit_function(layer.function, [&]<ExpertFunction Function>() {
      launch_for_each(device, params.count * kWarpThreads, OnSlot<T, Count, Function, Params>{params});
    });
  });
}

}  // namespace

void ActivateParams::run(Gpu device) const { launch_warp_per_slot(device, *this); }
void ActivateBackwardParams::run(Gpu device) const { launch_warp_per_slot(device, *this); }

}  // namespace backreel::detail
