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
constexpr int kBatch = 16;

// One feature of a row, over some of its keys.
template <class W>
struct Part {
  W max = std::numeric_limits<W>::lowest(), sum = 0;
  W total = 0;  // The result times the sum.

  // Takes on up to `Count` others. Lane i works out the factor of the i-th, whose statistics it is given.
  template <int Count>
  __device__ void merge(W scale, SoftmaxStatistics<W> other, const W (&results)[Count]) {
    const W new_max =
        warp_reduce<Count>(other.sum != 0 ? fmax(max, other.max) : max, [](W a, W b) { return fmax(a, b); });
    const W own_factor = std::exp(scale * (max - new_max));
    const W weight = other.sum * std::exp(scale * fmin(other.max - new_max, W{0}));
    max = new_max;
    sum = fma(own_factor, sum, warp_reduce<Count>(weight, [](W a, W b) { return a + b; }));
    total *= own_factor;
#pragma unroll
    for (int i = 0; i < Count; ++i) total = fma(warp_shuffle(weight, i), results[i], total);
  }

  __device__ W result() const { return sum == 0 ? 0 : total / sum; }
};

template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpThreads)
    merge_splits(const __grid_constant__ AttentionParams params,
                 const __grid_constant__ ForwardSchedule schedule) {
  using W = Wide<T>;
  __shared__ W results_by_warp[kMaxWarps][kWarpThreads];
  __shared__ SoftmaxStatistics<W> statistics_by_warp[kMaxWarps];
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
  const int64_t stride = params.rows() * params.value_width;
  for (int first = warp_index() * kBatch; first < splits; first += warps * kBatch) {
    W results[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) results[i] = first + i < splits ? partial[(first + i) * stride] : 0;
    const int split = first + (lane_index() % kBatch);
    own.merge(scale, split < splits ? statistics[split * params.rows()] : SoftmaxStatistics<W>{}, results);
  }
  if (warps > 1) {
    results_by_warp[warp_index()][lane_index()] = own.result();
    if (lane_index() == 0) statistics_by_warp[warp_index()] = {own.max, own.sum};
    __syncthreads();
    if (warp_index() > 0) return;
    W results[kMaxWarps];
#pragma unroll
    for (int i = 0; i < kMaxWarps; ++i) results[i] = i < warps ? results_by_warp[i][lane_index()] : 0;
    const int warp = lane_index() % kMaxWarps;
    own = {};
    own.merge(scale, warp < warps ? statistics_by_warp[warp] : SoftmaxStatistics<W>{}, results);
  }
  if (feature < params.value_width) *out = convert<T>(own.result());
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
