#pragma once

#include <backreel/dtype.h>

#include "ops/common/heads.h"
#include "ops/topk/topk_params.h"

namespace backreel::detail {

// scores[row, key] = sum over heads of weights[row, head] * relu(q[row, head] . k[key]), where a row is
// batch * queries + query. No size is 0.
//
// A score's bits depend on its own query and key, the dtype, `heads` and `width`, and on nothing else here.
// So any chunk of rows gives the scores that the whole would.
struct IndexerParams {
  DType dtype;
  Heads q, k;           // With aligned rows. `k` has one head.
  const void* weights;  // Dense [rows, heads], of the wide type.
  int64_t batch, queries, keys, heads, width;
  // By row, as top-k takes them. Scores outside a row's window need not be written.
  IndexView starts = {}, ends = {};
  void* scores;  // Of the wide type.
  int64_t scores_stride;

  BACKREEL_HOST_DEVICE int64_t rows() const { return batch * queries; }

  BACKREEL_HOST_DEVICE Range window(int64_t row) const { return window_of(starts, ends, row, keys); }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
