#pragma once

#include "cuda/attention/backward_workspace.h"
#include "cuda/attention/sparse/launchers.h"

// Backward on Hopper is two kernels, since no SM can hold a query's Q, dY and dQ beside a pipeline of keys.
// The first writes P and dS, and the second multiplies them out.
namespace backreel::detail::gpu {

// [lists, 2, halves, rows, 64 heads]: dS and then P, with a row for each slot, swizzled as in shared memory.
// dS lacks the scale, and P has kProbabilityBias. Both are zero past a list's end, up to a multiple of
// kTileKeys.
struct SparseWeights {
  static constexpr int kTileKeys = 64, kRowBytes = 128, kTileBytes = kTileKeys * kRowBytes;

  std::byte* data;
  int halves, plane_bytes;

  // Planes count dS's halves, and then P's.
  BACKREEL_HOST_DEVICE std::byte* plane(int64_t list, int number) const {
    return data + (((list * 2 * halves) + number) * plane_bytes);
  }
};

void launch_sparse_weights(Gpu device, const SparseAttentionBackwardParams& backward, const KeyLists& lists,
                           const SparseWeights& weights);

}  // namespace backreel::detail::gpu
