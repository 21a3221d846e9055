#include "launch.cuh"
#include "optimizer_kernel.h"
#include "pack.cuh"

namespace backreel::detail {
namespace {

using namespace gpu;

// The f32 state then moves in whole packs.
constexpr int kRun = kPackBytes / sizeof(float);

template <class T, class Grad, int Count, class Rule>
__device__ void update_run(const Update<Rule>& update, int64_t first) {
  using State = Pack<Wide<T>, Count>;
  const auto state_in = [first](void* buffer) {
    return reinterpret_cast<State*>(static_cast<Wide<T>*>(buffer) + first);
  };
  T* parameter = static_cast<T*>(update.parameter) + first;
  const auto stored = *reinterpret_cast<const Pack<T, Count>*>(parameter);
  const State grads = load_widened<Count>(static_cast<const Grad*>(update.grad) + first);
  State weights = NarrowFloat<T> ? *state_in(update.master) : State{};
  State averages[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    averages[n] = update.averages[n] != nullptr ? *state_in(update.averages[n]) : State{};
  }

#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (NarrowFloat<T>) {
      weights[i] = current_weight(stored[i], weights[i]);
    } else {
      weights[i] = stored[i];
    }
    weights[i] = update.rule(weights[i], grads[i], averages[0][i], averages[1][i]);
  }

  store_rounded(parameter, weights);
  if constexpr (NarrowFloat<T>) *state_in(update.master) = weights;
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (update.averages[n] != nullptr) *state_in(update.averages[n]) = averages[n];
  }
}

// A block takes one piece.
template <class Rule>
__global__ void __launch_bounds__(kBlockThreads, 4) update_pieces(const UpdateKernel<Rule> kernel) {
  take_turn();
  const Update<Rule> update = kernel.update_of(blockIdx.x);
  const Range range = kernel.elements_of(update, blockIdx.x);
  update.visit([&]<class T, class Grad>() {
    const bool has_runs =
        is_aligned(update.parameter, kRun * sizeof(T)) && is_aligned(update.grad, kRun * sizeof(Grad));
    const int64_t end_of_runs = has_runs ? range.end / kRun * kRun : range.begin;
#pragma unroll 1
    for (int64_t i = range.begin + (threadIdx.x * kRun); i < end_of_runs; i += kBlockThreads * kRun) {
      update_run<T, Grad, kRun>(update, i);
    }
#pragma unroll 1
    for (int64_t i = end_of_runs + threadIdx.x; i < range.end; i += kBlockThreads) {
      update_run<T, Grad, 1>(update, i);
    }
  });
}

}  // namespace

template <class Rule>
void UpdateKernel<Rule>::run(Gpu device) const {
  launch_grid(device, {.blocks = pieces, .starts_early = true}, update_pieces<Rule>, *this);
}

template void UpdateKernel<SgdRule>::run(Gpu) const;
template void UpdateKernel<AdamWRule>::run(Gpu) const;

}  // namespace backreel::detail
