#pragma once

#include "cuda/attention/schedule.h"
#include "cuda/primitives/launch.cuh"

// What attention's forward kernels share: the check of the lengths, and where results go.
namespace backreel::detail::gpu {

// By the whole grid.
__device__ inline void check_lengths(const AttentionParams& params) {
  if (!params.is_packed() && params.kv_lengths.data == nullptr) return;
  for (int64_t i = thread_index(); i <= params.sequences.count; i += int64_t{gridDim.x} * blockDim.x) {
    params.check(i);
  }
}

// Where one row's result goes: to the op's outputs, or to the split's own.
template <class W>
struct RowResult {
  W* partial;                        // Null if there is one split.
  SoftmaxStatistics<W>* statistics;  // Null if they are not wanted.

  __device__ RowResult(const AttentionParams& params, const ForwardSchedule& schedule, const QueryTile& tile,
                       int64_t token, int64_t head) {
    const int64_t row = (tile.split * params.rows()) + params.row_of(tile.problem, token, head);
    const bool is_split = schedule.splits > 1;
    void* all = is_split ? schedule.partial_statistics : params.statistics;
    partial = is_split ? static_cast<W*>(schedule.partial_out) + (row * params.value_width) : nullptr;
    statistics = all != nullptr ? static_cast<SoftmaxStatistics<W>*>(all) + row : nullptr;
  }

  __device__ void store_statistics(W max, W sum) const {
    if (statistics != nullptr) *statistics = {sum == 0 ? 0 : max, sum};
  }
};

}  // namespace backreel::detail::gpu
