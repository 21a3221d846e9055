#pragma once

#include "cuda/attention/sparse/launchers.h"

// Backward on Hopper is two kernels, since no SM can hold a query's Q, dY and dQ beside a pipeline of keys.
// The first writes P and dS, and the second multiplies them out.
namespace backreel::detail::gpu {

// [lists, steps, 2, halves] boxes of 64 keys by 64 heads, dS and then P, each as it lies in shared memory. dS
// includes the scale. Both are zero past a list's end, up to the end of that step.
struct SparseWeights {
  static constexpr int kKeys = 64, kBoxBytes = kKeys * 128;

  std::byte* data;
  int steps, halves;

  BACKREEL_HOST_DEVICE int step_bytes() const { return 2 * halves * kBoxBytes; }
  BACKREEL_HOST_DEVICE std::byte* at(int64_t list, int step) const {
    return data + (((list * steps) + step) * step_bytes());
  }
};

void launch_sparse_weights(Gpu device, const SparseAttentionBackwardParams& backward, const KeyLists& lists,
                           const SparseWeights& weights);

}  // namespace backreel::detail::gpu
