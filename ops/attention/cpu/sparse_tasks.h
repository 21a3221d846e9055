#pragma once

#include "core/cpu/vector_level.h"
#include "ops/attention/sparse_attention_params.h"

namespace backreel::detail::cpu {

// Consecutive tasks of sparse attention. A task is a block of one list's heads.
struct SparseTasks {
  const SparseAttentionParams& params;
  const SparseAttentionBackwardParams* backward;  // Null in the forward pass.
  int64_t block_heads;
  Range numbers;

  int64_t blocks() const { return divide_up(params.heads_per_group(), block_heads); }
};

void attend(Portable, const SparseTasks& tasks);
void attend(Avx2, const SparseTasks& tasks);
void attend(Avx512, const SparseTasks& tasks);

}  // namespace backreel::detail::cpu
