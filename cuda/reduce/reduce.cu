#include "cuda/primitives/launch.cuh"
#include "cuda/reduce/plan.h"
#include "ops/common/reduce_params.h"
#include "ops/reduce/norm_params.h"

// A block takes one split of a few outputs. Each thread reduces every (lanes * splits)th position of one
// output, and a tree in shared memory merges an output's lanes. A second launch merges the splits.
namespace backreel::detail {
namespace {

using namespace gpu;

// The second pass reads the first one's states, [outputs, splits].
template <class Reducer>
struct OfPartials : Reducer {
  const typename Reducer::State* partials;

  __device__ auto load(int64_t offset, int64_t /*position*/) const { return partials[offset]; }
};

template <class Reducer>
__global__ void __launch_bounds__(ReducePlan::kThreads)
    reduce(const Reducer reducer, const ReducePlan plan, typename Reducer::State* partials) {
  using State = typename Reducer::State;
  __shared__ State states[ReducePlan::kThreads];

  // Neighbouring threads read neighbouring elements.
  const int thread = threadIdx.x;
  const int width = plan.outputs_per_block();
  const int lane_stride = plan.inner == 1 ? 1 : width;
  const int lane = thread / lane_stride % plan.lanes;
  const int64_t split = blockIdx.x % plan.splits;
  const int64_t output =
      (blockIdx.x / plan.splits * width) + (plan.inner == 1 ? thread / plan.lanes : thread % width);

  const int64_t first = (output / plan.inner * plan.length * plan.inner) + (output % plan.inner);
  pdl_sync();

  State state = Reducer::identity();
  if (output < plan.outputs) {
    // A batch is loaded before any of it is merged, or each load would wait behind a merge's branches.
    constexpr int kBatch = 8;
    const int64_t stride = plan.splits * plan.lanes;
    const auto load = [&](int64_t position) {
      return reducer.load(first + (position * plan.inner), position);
    };
    int64_t i = (split * plan.lanes) + lane;
#pragma unroll 1
    for (; i + ((kBatch - 1) * stride) < plan.length; i += kBatch * stride) {
      State batch[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) batch[j] = load(i + (j * stride));
#pragma unroll
      for (int j = 0; j < kBatch; ++j) state = reducer.merge(state, batch[j]);
    }
#pragma unroll 4
    for (; i < plan.length; i += stride) state = reducer.merge(state, load(i));
  }
  for (int half = plan.lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) states[thread] = state;
    __syncthreads();
    if (lane < half) state = reducer.merge(state, states[thread + (half * lane_stride)]);
  }
  if (lane != 0 || output >= plan.outputs) return;
  if (plan.splits == 1) {
    reducer.store(output, state);
  } else {
    partials[(output * plan.splits) + split] = state;
  }
}

Grid grid_for(const ReducePlan& plan) {
  return {.blocks = plan.blocks(), .threads = ReducePlan::kThreads, .pdl = true};
}

}  // namespace

template <class Functor>
void ReduceParams<Functor>::run(Gpu device) const {
  const ReducePlan plan = ReducePlan::of(outer, length, inner);
  functor.visit([&]<class Reducer>(const Reducer& reducer) {
    const Scratch<typename Reducer::State> partials(device, plan.splits > 1 ? plan.outputs * plan.splits : 0);
    launch_grid(device, grid_for(plan), reduce<Reducer>, reducer, plan, partials.data());
    if (plan.splits == 1) return;
    ReducePlan merge = ReducePlan::of(plan.outputs, plan.splits, 1);
    merge.splits = 1;
    launch_grid(device, grid_for(merge), reduce<OfPartials<Reducer>>,
                OfPartials<Reducer>{reducer, partials.data()}, merge, nullptr);
  });
}

template void ReduceParams<Sum>::run(Gpu) const;
template void ReduceParams<ArgExtreme>::run(Gpu) const;
template void ReduceParams<Norm>::run(Gpu) const;

}  // namespace backreel::detail
