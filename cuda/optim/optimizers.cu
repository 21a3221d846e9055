#include "cuda/optim/tensor_list.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/optim/optimizer_params.h"

// Two multi-tensor kernels. In the check a warp takes one chunk, with many loads in flight, and one extra
// thread for each parameter begins its step. In the update a block takes one chunk.
namespace backreel::detail {
namespace {

using namespace gpu;

template <class T, class Grad, class Rule>
__device__ bool can_vectorize(const Update<Rule>& update) {
  return is_aligned(update.parameter, kListVector * sizeof(T)) &&
         is_aligned(update.grad, kListVector * sizeof(Grad));
}

// The compiler drops the loads that the rule does not use. The others stay in L2 for the update.
template <class T, class Grad, int Count, class Rule>
__device__ bool accepts_vector(const Update<Rule>& update, const GradientScale& scale, int64_t first) {
  using State = Pack<Wide<T>, Count>;
  const auto weights = static_cast<const Pack<T, Count>*>(update.parameter)[first / Count];
  const auto grads = static_cast<const Pack<Grad, Count>*>(update.grad)[first / Count];
  const auto* averages = static_cast<const State*>(update.averages[0]);
  const State average = averages != nullptr ? averages[first / Count] : State{};
  bool accepts = true;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    accepts &= update.rule.template accepts<T>(widen(weights[i]), scale(widen(grads[i])), average[i]);
  }
  return accepts;
}

template <class Rule>
__global__ void __launch_bounds__(kBlockThreads, 4) check_chunks(const CheckUpdatesParams<Rule> params) {
  const int64_t thread = reversed_thread_index();
  const int64_t chunk = thread / kWarpThreads;
  GradientScale scale(1);
  if (params.clips()) {
    pdl_sync();
    if (chunk < params.chunks && params.accepts_all()) return;
    scale = params.scale();
  }
  // The table comes from a memcpy, never from the previous kernel, so the search can precede the PDL wait.
  const Update<Rule> update = params.entry_of(chunk);
  pdl_sync();
  if (const int64_t extra = thread - (params.chunks * kWarpThreads); extra >= 0) {
    if (extra < params.count) params.begin_step(extra);
    return;
  }
  bool accepts = true;
  update.visit([&]<class T, class Grad>() {
    for_each_vector<kWarpThreads, 16>(
        params.elements_of(update, chunk), can_vectorize<T, Grad>(update),
        [&]<int Count>(int64_t first) { accepts &= accepts_vector<T, Grad, Count>(update, scale, first); });
  });
  if (!accepts) atomicMin(&params.verdict->first_bad_grad, static_cast<BadGradIndex>(update.position));
}

template <class T, class Grad, int Count, class Rule>
__device__ void update_vector(const Update<Rule>& update, const GradientScale& scale, int64_t first) {
  using State = Pack<Wide<T>, Count>;
  const auto state_in = [first](void* buffer) {
    return reinterpret_cast<State*>(static_cast<Wide<T>*>(buffer) + first);
  };
  T* parameter = static_cast<T*>(update.parameter) + first;
  const auto stored = *reinterpret_cast<const Pack<T, Count>*>(parameter);
  State grads = load_widened<Count>(static_cast<const Grad*>(update.grad) + first);
  State weights = NarrowFloat<T> ? *state_in(update.master) : State{};
  State averages[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    averages[n] = update.averages[n] != nullptr ? *state_in(update.averages[n]) : State{};
  }

#pragma unroll
  for (int i = 0; i < Count; ++i) grads[i] = scale(grads[i]);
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

template <class Rule>
__global__ void __launch_bounds__(kBlockThreads, 4) update_chunks(const UpdateParams<Rule> params) {
  pdl_sync();
  const BadGradIndex first_bad_grad = params.verdict->first_bad_grad;
  const Update<Rule> update = params.entry_of(blockIdx.x);
  if (first_bad_grad != kNoBadGrad) {
    if (thread_index() == 0) params.refused.raise(static_cast<int64_t>(first_bad_grad));
    return;
  }
  if (blockIdx.x == update.first_chunk && threadIdx.x == 0) ++*update.steps;
  update.visit([&]<class T, class Grad>() {
    for_each_vector<kBlockThreads, 1>(params.elements_of(update, blockIdx.x), can_vectorize<T, Grad>(update),
                                      [&]<int Count>(int64_t first) {
                                        update_vector<T, Grad, Count>(update, params.verdict->scale, first);
                                      });
  });
}

}  // namespace

template <class Rule>
void CheckUpdatesParams<Rule>::run(Gpu device) const {
  const int64_t blocks = divide_up((this->chunks * kWarpThreads) + this->count, kBlockThreads);
  launch_grid(device, {.blocks = blocks, .pdl = true}, check_chunks<Rule>, *this);
}

template <class Rule>
void UpdateParams<Rule>::run(Gpu device) const {
  launch_grid(device, {.blocks = this->chunks, .pdl = true}, update_chunks<Rule>, *this);
}

template void CheckUpdatesParams<SgdRule>::run(Gpu) const;
template void CheckUpdatesParams<AdamWRule>::run(Gpu) const;
template void UpdateParams<SgdRule>::run(Gpu) const;
template void UpdateParams<AdamWRule>::run(Gpu) const;

}  // namespace backreel::detail
