#pragma once

#include <algorithm>

namespace backreel::detail::gpu {

// Tensor cores round toward zero as they add, which would shrink a very long sum by whole percents.
constexpr int kStepsInTensorCoreRun = 256;

// A long sum loses accuracy, so it is cut into runs, whose totals wait in local memory. `sum_run(length)`
// sets `sums` to those of the next run. An empty sum is one run of length 0.
template <int LongestRun, class Depth, int Count, class SumRun>
__device__ __forceinline__ void sum_in_runs(Depth depth, float (&sums)[Count], const SumRun& sum_run) {
  volatile float earlier[Count];
  for (Depth done = 0;; done += LongestRun) {
    sum_run(static_cast<int>(std::min<Depth>(depth - done, LongestRun)));
    if (depth <= LongestRun) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (done > 0) sums[i] += earlier[i];
      earlier[i] = sums[i];
    }
    if (depth - done <= LongestRun) return;
  }
}

}  // namespace backreel::detail::gpu
