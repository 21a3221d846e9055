#include <limits>

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/attention/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"

// Merges the results of attention over parts of the keys. A block takes 32 features of one row, a lane one of
// them, and the warps share out the splits.
namespace backreel::detail::gpu {
namespace {

constexpr int kMaxWarps = 16;

template <class T>
__global__ void merge_splits(const __grid_constant__ AttentionParams params,
                             const __grid_constant__ ForwardSchedule schedule) {
  using W = Wide<T>;
  __shared__ W totals[kMaxWarps][kWarpThreads], sums[kMaxWarps];
  // There are splits only where rows are few, so 32 bits do.
  const auto chunks = static_cast<uint32_t>(divide_up(params.value_width, kWarpThreads));
  const uint32_t row = blockIdx.x / chunks;
  const int64_t feature = (int64_t{blockIdx.x % chunks} * kWarpThreads) + lane_index();
  const auto* statistics = static_cast<const SoftmaxStatistics<W>*>(schedule.partial_statistics) + row;
  const W* partial = static_cast<const W*>(schedule.partial_out) + (row * params.value_width) +
                     std::min(feature, params.value_width - 1);
  const int warps = blockDim.x / kWarpThreads;
  pdl_sync();

  W row_max = std::numeric_limits<W>::lowest();
#pragma unroll 4
  for (int split = lane_index(); split < schedule.splits; split += kWarpThreads) {
    const SoftmaxStatistics<W> part = statistics[split * params.rows()];
    row_max = part.sum != 0 ? fmax(row_max, part.max) : row_max;
  }
  row_max = warp_reduce<kWarpThreads>(row_max, [](W a, W b) { return fmax(a, b); });

  W total = 0;
  W sum = 0;
#pragma unroll 8
  for (int split = warp_index(); split < schedule.splits; split += warps) {
    const SoftmaxStatistics<W> part = statistics[split * params.rows()];
    const W weight = part.sum * std::exp(static_cast<W>(params.scale) * fmin(part.max - row_max, W{0}));
    total = fma(weight, partial[split * params.rows() * params.value_width], total);
    sum += weight;
  }
  totals[warp_index()][lane_index()] = total;
  if (lane_index() == 0) sums[warp_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || feature >= params.value_width) return;

  for (int warp = 1; warp < warps; ++warp) {
    total += totals[warp][lane_index()];
    sum += sums[warp];
  }
  const auto queries = static_cast<uint32_t>(params.queries);
  const auto heads = static_cast<uint32_t>(params.heads);
  params.out.at<T>(row / queries / heads, row % queries, row / queries % heads)[feature] =
      convert<T>(sum == 0 ? 0 : total / sum);
  if (feature == 0 && params.statistics != nullptr) {
    static_cast<SoftmaxStatistics<W>*>(params.statistics)[row] = {sum == 0 ? 0 : row_max, sum};
  }
}

}  // namespace

void launch_merge_splits(Gpu device, const AttentionParams& params, const ForwardSchedule& schedule) {
  const auto warps = static_cast<int>(std::min<int64_t>(divide_up(schedule.splits, 4), kMaxWarps));
  const Grid grid{.blocks = params.rows() * divide_up(params.value_width, kWarpThreads),
                  .threads = warps * kWarpThreads,
                  .pdl = true};
  visit_float(params.dtype, [&]<class T>() { launch_grid(device, grid, merge_splits<T>, params, schedule); });
}

}  // namespace backreel::detail::gpu
