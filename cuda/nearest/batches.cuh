#pragma once

#include "launch.cuh"
#include "nearest_kernel.h"

// Batch ids, as the GPU's kernels check and search them.
namespace backreel::detail::gpu {

// By all threads of the grid.
__device__ inline void check_ids(const BatchIds& batch) {
  if (batch.ids.data == nullptr) return;
  for (int64_t row = thread_index(); row < batch.rows; row += int64_t{gridDim.x} * blockDim.x) {
    batch.check(row);
  }
}

// As BatchIds::rows_with, but it waits for memory once for every eightfold step. Unsorted ids give some range
// within bounds.
__device__ inline Range find_rows(const BatchIds& batch, int64_t id) {
  if (batch.ids.data == nullptr) return {0, id == 0 ? batch.rows : 0};
  constexpr int kBits = 3;
  const auto id_at = [&](int64_t row) { return batch.ids[row < batch.rows ? row : batch.rows - 1]; };
  Range found{0, 0};
  for (int64_t step = int64_t{1} << ((63 - __clzll(batch.rows)) / kBits * kBits); step > 0; step >>= kBits) {
    int below = 0;
    int within = 0;
#pragma unroll
    for (int i = 1; i < 1 << kBits; ++i) {
      below += id_at(found.begin + (i * step) - 1) < id;
      within += id_at(found.end + (i * step) - 1) <= id;
    }
    found = {found.begin + (below * step), found.end + (within * step)};
  }
  const Range all{0, batch.rows};
  return {all.clamp(found.begin), all.clamp(found.end)};
}

// The rows of y that a query may choose from. None is a fault.
__device__ inline Range find_candidates(const NearestKernel& kernel, int64_t query) {
  const int64_t id = kernel.batch_x[query];
  const Range range = find_rows(kernel.batch_y, id);
  if (range.size() == 0 && __ldcg(&kernel.no_candidates.slot->taken) == 0) {
    // Only the first fault is kept. If bad ids misled the search, they are the cause to name.
    kernel.batch_x.check(query);
#pragma unroll 1
    for (int64_t row = 0; row < kernel.batch_y.rows; ++row) kernel.batch_y.check(row);
    kernel.no_candidates.raise(id, query);
  }
  return range;
}

}  // namespace backreel::detail::gpu
