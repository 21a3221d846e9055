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

constexpr int kMaxWarps = 8;
// The splits that a warp has in flight.
constexpr int kBatch = 4;

// One feature of a row, over some of its keys.
template <class W>
struct Part {
  W max = std::numeric_limits<W>::lowest(), sum = 0;
  W total = 0;  // The result times the sum.

  // Takes on `count` others, at most `Count`, whose loads all start before the first is needed.
  template <int Count>
  __device__ void merge(W scale, int count, const auto& other) {
    Part parts[Count + 1] = {*this};
#pragma unroll
    for (int i = 0; i < Count; ++i) parts[i + 1] = other(min(i, count - 1));
#pragma unroll
    for (const Part& part : parts) max = part.sum != 0 ? fmax(max, part.max) : max;
    sum = total = 0;
#pragma unroll
    for (int i = 0; i <= Count; ++i) {
      const W factor = i <= count ? std::exp(scale * fmin(parts[i].max - max, W{0})) : 0;
      sum = fma(factor, parts[i].sum, sum);
      total = i <= count ? fma(factor, parts[i].total, total) : total;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpThreads)
    merge_splits(const __grid_constant__ AttentionParams params,
                 const __grid_constant__ ForwardSchedule schedule) {
  using W = Wide<T>;
  __shared__ W by_warp[kMaxWarps][3][kWarpThreads];
  // There are splits only where rows are few, so 32 bits do.
  const auto chunks = static_cast<uint32_t>(divide_up(params.value_width, kWarpThreads));
  const uint32_t row = blockIdx.x / chunks;
  const int64_t feature = (int64_t{blockIdx.x % chunks} * kWarpThreads) + lane_index();
  const auto* statistics = static_cast<const SoftmaxStatistics<W>*>(schedule.partial_statistics) + row;
  const W* partial = static_cast<const W*>(schedule.partial_out) + (row * params.value_width) +
                     std::min(feature, params.value_width - 1);
  const int warps = blockDim.x / kWarpThreads;
  const auto splits = static_cast<int>(schedule.splits);
  const auto scale = static_cast<W>(params.scale);
  const auto queries = static_cast<uint32_t>(params.queries);
  const auto heads = static_cast<uint32_t>(params.heads);
  T* out = params.out.at<T>(row / queries / heads, row % queries, row / queries % heads) + feature;
  pdl_sync();

  Part<W> own;
  for (int first = warp_index() * kBatch; first < splits; first += warps * kBatch) {
    own.template merge<kBatch>(scale, splits - first, [&](int i) {
      const int64_t offset = (first + i) * params.rows();
      const auto [max, sum] = statistics[offset];
      return Part<W>{max, sum, sum * partial[offset * params.value_width]};
    });
  }
  const auto slot = [&](int warp, int field) -> W& { return by_warp[warp][field][lane_index()]; };
  slot(warp_index(), 0) = own.max;
  slot(warp_index(), 1) = own.sum;
  slot(warp_index(), 2) = own.total;
  __syncthreads();
  if (warp_index() > 0 || feature >= params.value_width) return;

  for (int first = 1; first < warps; first += 2 * kBatch) {
    own.template merge<2 * kBatch>(scale, warps - first, [&](int i) {
      return Part<W>{slot(first + i, 0), slot(first + i, 1), slot(first + i, 2)};
    });
  }
  *out = convert<T>(own.sum == 0 ? 0 : own.total / own.sum);
  if (feature == 0 && params.statistics != nullptr) {
    static_cast<SoftmaxStatistics<W>*>(params.statistics)[row] = {own.sum == 0 ? 0 : own.max, own.sum};
  }
}

}  // namespace

void launch_merge_splits(Gpu device, const AttentionParams& params, const ForwardSchedule& schedule) {
  const auto warps = static_cast<int>(std::min<int64_t>(divide_up(schedule.splits, kBatch), kMaxWarps));
  const Grid grid{.blocks = params.rows() * divide_up(params.value_width, kWarpThreads),
                  .threads = warps * kWarpThreads,
                  .pdl = true};
  visit_float(params.dtype, [&]<class T>() { launch_grid(device, grid, merge_splits<T>, params, schedule); });
}

}  // namespace backreel::detail::gpu
