#pragma once

#include <algorithm>

#include "core/cpu/vector_level.h"
#include "ops/topk/indexer_params.h"

namespace backreel::detail::cpu {

// A task is a block of one batch row's queries and a block of its keys.
struct IndexerTasks {
  // Whole panels at every vector level.
  static constexpr int64_t kKeys = 768;
  // The heads of a block of queries, which repay the transposition of each key.
  static constexpr int64_t kHeads = 512;

  explicit IndexerTasks(const IndexerParams& params)
      : queries(std::clamp<int64_t>(kHeads / params.heads, 1, params.queries)),
        query_blocks(divide_up(params.queries, queries)),
        key_blocks(divide_up(params.keys, kKeys)) {}

  int64_t queries;  // In a block.
  int64_t query_blocks, key_blocks;
};

void score_blocks(Portable, const IndexerParams& params, Range tasks);
void score_blocks(Avx2, const IndexerParams& params, Range tasks);
void score_blocks(Avx512, const IndexerParams& params, Range tasks);

}  // namespace backreel::detail::cpu
