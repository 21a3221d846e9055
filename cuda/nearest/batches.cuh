#pragma once

#include "cuda/primitives/launch.cuh"
#include "ops/nearest/nearest_params.h"

// Batch ids, as the GPU's kernels check and search them.
namespace backreel::detail::gpu::nearest {

// Called by all threads of the grid.
__device__ inline void check_ids(const BatchIds& batch) {
  if (batch.ids.data == nullptr) return;
  for (int64_t row = thread_index(); row < batch.rows; row += int64_t{gridDim.x} * blockDim.x) {
    batch.check(row);
  }
}

// BatchIds::rows_with as an 8-ary search, whose loads overlap. Unsorted ids give some range within bounds.
template <class Id>
__device__ Range find_rows_among(const Id* ids, unsigned rows, int64_t id) {
  constexpr int kBits = 3;
  unsigned begin = 0;
  unsigned end = 0;
#pragma unroll 1
  for (unsigned step = 1U << ((31 - __clz(rows)) / kBits * kBits); step > 0; step >>= kBits) {
    int below = 0;
    int within = 0;
#pragma unroll
    for (int i = 1; i < 1 << kBits; ++i) {
      below += ids[min(begin + (i * step), rows) - 1] < id;
      within += ids[min(end + (i * step), rows) - 1] <= id;
    }
    begin = min(begin + (below * step), rows);
    end = min(end + (within * step), rows);
  }
  return {begin, end};
}

__device__ inline Range find_rows(const BatchIds& batch, int64_t id) {
  if (batch.ids.data == nullptr || batch.rows == 0) return {0, id == 0 ? batch.rows : 0};
  // 32-bit positions halve the work, and eight times this many rows fit them.
  if (batch.rows >= 1 << 28) return batch.rows_with(id);
  const auto rows = static_cast<unsigned>(batch.rows);
  return batch.ids.is_64_bit ? find_rows_among(static_cast<const int64_t*>(batch.ids.data), rows, id)
                             : find_rows_among(static_cast<const int32_t*>(batch.ids.data), rows, id);
}

// The rows of y in a query's batch, for a kernel that also checks the ids.
__device__ inline Range find_candidates(const NearestParams& params, int64_t query) {
  const int64_t id = params.batch_x[query];
  const Range range = find_rows(params.batch_y, id);
  if (range.size() == 0 && params.needs_points && __ldcg(&params.no_points.slot->taken) == 0) {
    // Only the first fault is kept. If bad ids misled the search, they are the fault to report.
    params.batch_x.check(query);
#pragma unroll 1
    for (int64_t row = 0; row < params.batch_y.rows; ++row) params.batch_y.check(row);
    params.no_points.raise(id, query);
  }
  return range;
}

}  // namespace backreel::detail::gpu::nearest
