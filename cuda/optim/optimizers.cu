#include "cuda/optim/tensor_list.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/optim/optimizer_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

template <class T, class Grad, class Rule>
__device__ bool has_runs(const Update<Rule>& update) {
  return is_aligned(update.parameter, kListRun * sizeof(T)) &&
         is_aligned(update.grad, kListRun * sizeof(Grad));
}

// The compiler drops the loads that the rule does not look at. The others stay in the cache for the update.
template <class T, class Grad, int Count, class Rule>
__device__ bool takes_run(const Update<Rule>& update, int64_t first) {
  using State = Pack<Wide<T>, Count>;
  const auto weights = static_cast<const Pack<T, Count>*>(update.parameter)[first / Count];
  const auto grads = static_cast<const Pack<Grad, Count>*>(update.grad)[first / Count];
  const auto* averages = static_cast<const State*>(update.averages[0]);
  const State earlier = averages != nullptr ? averages[first / Count] : State{};
  bool takes = true;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    takes &= update.rule.template takes<T>(widen(weights[i]), Wide<T>{widen(grads[i])}, earlier[i]);
  }
  return takes;
}

// A warp takes one piece, with many loads in flight. Further threads start a rule each.
template <class Rule>
__global__ void __launch_bounds__(kBlockThreads, 4) check_pieces(const CheckUpdatesParams<Rule> params) {
  const int64_t thread = thread_index_from_last_block();
  const int64_t piece = thread / kWarpThreads;
  // The table comes from a copy, never from the previous kernel, so the search need not wait for that.
  const Update<Rule> update = params.entry_of(piece);
  pdl_sync();
  if (const int64_t spare = thread - (params.pieces * kWarpThreads); spare >= 0) {
    if (spare < params.count) params.entries[spare].rule.start(*params.entries[spare].steps + 1);
    return;
  }
  bool takes = true;
  update.visit([&]<class T, class Grad>() {
    for_each_run<kWarpThreads, 16>(
        params.elements_of(update, piece), has_runs<T, Grad>(update),
        [&]<int Count>(int64_t first) { takes &= takes_run<T, Grad, Count>(update, first); });
  });
  if (!takes) atomicMin(params.refusal, static_cast<Refusal>(update.position));
}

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
      weights[i] = unless_stale(weights[i], stored[i]);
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
__global__ void __launch_bounds__(kBlockThreads, 4) update_pieces(const UpdateParams<Rule> params) {
  pdl_sync();
  const Refusal refusal = *params.refusal;
  const Update<Rule> update = params.entry_of(blockIdx.x);
  if (refusal != kNoRefusal) {
    if (thread_index() == 0) params.refused.raise(static_cast<int64_t>(refusal));
    return;
  }
  if (blockIdx.x == update.first_piece && threadIdx.x == 0) ++*update.steps;
  update.visit([&]<class T, class Grad>() {
    for_each_run<kBlockThreads, 1>(
        params.elements_of(update, blockIdx.x), has_runs<T, Grad>(update),
        [&]<int Count>(int64_t first) { update_run<T, Grad, Count>(update, first); });
  });
}

}  // namespace

template <class Rule>
void CheckUpdatesParams<Rule>::run(Gpu device) const {
  const int64_t blocks = divide_up((this->pieces * kWarpThreads) + this->count, kBlockThreads);
  launch_grid(device, {.blocks = blocks, .pdl = true}, check_pieces<Rule>, *this);
}

template <class Rule>
void UpdateParams<Rule>::run(Gpu device) const {
  launch_grid(device, {.blocks = this->pieces, .pdl = true}, update_pieces<Rule>, *this);
}

template void CheckUpdatesParams<SgdRule>::run(Gpu) const;
template void CheckUpdatesParams<AdamWRule>::run(Gpu) const;
template void UpdateParams<SgdRule>::run(Gpu) const;
template void UpdateParams<AdamWRule>::run(Gpu) const;

}  // namespace backreel::detail
