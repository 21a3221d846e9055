#pragma once

#include "cuda/attention/sparse/key_lists.h"

namespace backreel::detail::gpu {

// What the Hopper kernels take: DeepSeek's widths, with v the first columns of k.
struct LatentShape {
  static constexpr int kWidth = 576, kValueWidth = 512;
  static constexpr int kMaxHeads = 128;  // Of a group.
  // Tensor cores truncate as they accumulate, and these kernels have no registers to spare for promotion.
  static constexpr int kMaxCount = 16384;
};

void launch_plain_sparse_attention(Gpu device, const SparseAttentionParams& params, const KeyLists& lists);
void launch_plain_sparse_backward(Gpu device, const SparseAttentionBackwardParams& backward,
                                  const KeyLists& lists);

void launch_hopper_sparse_attention(Gpu device, const SparseAttentionParams& params, const KeyLists& lists);
void launch_hopper_sparse_backward(Gpu device, const SparseAttentionBackwardParams& backward,
                                   const KeyLists& lists);

}  // namespace backreel::detail::gpu
