#pragma once

#include <algorithm>

namespace backreel::detail::gpu {

// Tensor cores round toward zero as they accumulate, which would shrink a very long sum by whole percents.
constexpr int kTensorCorePromotionSteps = 256;

// Accumulator promotion: after each `Interval` of K the accumulator is added to a total in local memory, with
// ordinary rounding, and starts again. `mainloop(length)` sets it for the next stretch of K, which is empty
// if all of K is. It ends up with the total. `rescaled(total, i)` brings the total so far to the scale of the
// latest stretch.
template <int Interval, class Length, int Count, class Mainloop, class Rescale>
__device__ __forceinline__ void accumulate_with_promotion(Length k, float (&accumulator)[Count],
                                                          const Mainloop& mainloop, const Rescale& rescaled) {
  volatile float promoted[Count];
  for (Length done = 0;; done += Interval) {
    mainloop(static_cast<int>(std::min<Length>(k - done, Interval)));
    if (k <= Interval) return;
    // Volatile accesses keep their order. So only the loads of one batch overlap, in the few spare registers.
    constexpr int kBatch = 8;
    static_assert(Count % kBatch == 0);
#pragma unroll
    for (int first = 0; first < Count; first += kBatch) {
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        if (done > 0) accumulator[i] += rescaled(promoted[i], i);
      }
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) promoted[i] = accumulator[i];
    }
    if (k - done <= Interval) return;
  }
}

template <int Interval, class Length, int Count, class Mainloop>
__device__ __forceinline__ void accumulate_with_promotion(Length k, float (&accumulator)[Count],
                                                          const Mainloop& mainloop) {
  accumulate_with_promotion<Interval>(k, accumulator, mainloop, [](float total, int /*i*/) { return total; });
}

}  // namespace backreel::detail::gpu
