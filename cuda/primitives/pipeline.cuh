#pragma once

#include "cuda/primitives/mbarrier.cuh"

// The mbarrier pipeline of every warp-specialized kernel, from sm_80 on. A producer fills stages of shared
// memory in turn, and consumers read them. The kernel owns the stages; this holds their barriers.
namespace backreel::detail::gpu {

// One thread's place in a pipeline. It is a single counter, since consumers have no register to spare.
template <unsigned MaxStages>
struct PipelineState {
  unsigned count = 0;

  __device__ unsigned stage() const { return count % MaxStages; }
  __device__ unsigned phase() const { return count / MaxStages; }  // Barriers look only at its parity.

  // A kernel that sizes its stages at run time says how many it has.
  __device__ void advance(unsigned stages = MaxStages) {
    if (++count % MaxStages == stages) count += MaxStages - stages;
  }
  // Only where all MaxStages are in use.
  __device__ PipelineState minus(unsigned steps) const { return {count - steps}; }
};

// It lives in shared memory.
template <unsigned MaxStages>
class Pipeline {
 public:
  using State = PipelineState<MaxStages>;

  // One thread calls it, before a barrier of all who use the pipeline. The counts are arrivals for each
  // stage.
  __device__ void init(int producer_arrivals, int consumer_arrivals) {
    for (ptx::Mbarrier& barrier : full_) barrier.init(producer_arrivals);
    for (ptx::Mbarrier& barrier : empty_) barrier.init(consumer_arrivals);
  }

  // Waits until the stage is empty, and gives the full barrier that the loads into it must signal.
  __device__ ptx::Mbarrier& producer_acquire(State state) {
    empty_[state.stage()].wait(state.phase() - 1);
    return full_[state.stage()];
  }

  __device__ void consumer_wait(State state) { full_[state.stage()].wait(state.phase()); }
  __device__ bool is_full(State state) { return full_[state.stage()].test(state.phase()); }
  // A consumer releases a stage by arriving here, in each block whose producer writes to it.
  __device__ ptx::Mbarrier& empty_barrier(State state) { return empty_[state.stage()]; }

 private:
  ptx::Mbarrier full_[MaxStages], empty_[MaxStages];
};

}  // namespace backreel::detail::gpu
