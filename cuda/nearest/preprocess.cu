#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/fallback.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/primitives/ptx.cuh"

// Step 1 of a filtered search: checks the ids and finds each row's batch, a thread to a row, with y in the
// first blocks and x in the rest. The warp that has a batch's first point chooses its centre and scale.
namespace backreel::detail::gpu::nearest {
namespace {

constexpr int kThreads = 128;

// Enough to ignore two outliers. A poor centre or scale costs only time.
constexpr int kSamples = 9;

__device__ float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// The power of two that takes `spread` into [2, 4), which leaves room for rows hundreds of times as long.
// It is never so small that a difference too large for f32 could be short enough to pack.
__device__ float scale_for(uint32_t spread_bits) {
  constexpr int kBias = 127;
  const int exponent = 1 - (static_cast<int>(spread_bits >> 23) - kBias);
  return __int_as_float((kBias + max(min(exponent, 126), -110)) << 23);
}

// Called by the whole warp. The centre is each feature's median of medians. A point's spread is its largest
// difference from that, and the batch's is the third largest of those.
template <class T>
__device__ void sample_batch(const NearestParams& params, const FilterParams& filter, int first_point,
                             int points) {
  const int batch = BatchStats::index(first_point);
  const int features = static_cast<int>(params.features);
  const T* samples[kSamples];
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const int64_t point = first_point + (int64_t{points} * ((2 * i) + 1) / (2 * kSamples));
    samples[i] = static_cast<const T*>(params.y) + (point * features);
  }

  constexpr int kUnroll = 8;
  float spreads[kSamples] = {};
  for (int first = lane_index(); first < filter.columns(); first += kUnroll * kWarpThreads) {
    T read[kUnroll][kSamples];
#pragma unroll
    for (int j = 0; j < kUnroll; ++j) {
      const int feature = first + (j * kWarpThreads);
#pragma unroll
      for (int i = 0; i < kSamples; ++i) read[j][i] = feature < features ? samples[i][feature] : T{};
    }
#pragma unroll
    for (int j = 0; j < kUnroll; ++j) {
      const int feature = first + (j * kWarpThreads);
      if (feature >= filter.columns()) break;
      const auto value = [&](int i) { return convert<float>(read[j][i]); };
      const auto third = [&](int i) { return median(value(i), value(i + 3), value(i + 6)); };
      const float middle = median(third(0), third(1), third(2));
      const float centre = isfinite(middle) ? middle : 0;
      filter.centre(batch)[feature] = centre;
#pragma unroll
      for (int i = 0; i < kSamples; ++i) spreads[i] = fmaxf(spreads[i], fabsf(value(i) - centre));
    }
  }

  uint32_t largest[3] = {};
#pragma unroll
  for (const float own : spreads) {
    const uint32_t spread = warp_max(__float_as_uint(own));
    largest[2] = max(largest[2], min(largest[1], spread));
    largest[1] = max(largest[1], min(largest[0], spread));
    largest[0] = max(largest[0], spread);
  }
  // If most samples equal the centre, use the largest spread. If all do, use a scale of 1.
  const uint32_t spread = largest[2] != 0 ? largest[2] : largest[0];
  if (lane_index() == 0) filter.stats[batch] = {.scale = spread != 0 ? scale_for(spread) : 1, .radius = 0};
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    preprocess(const NearestParams params, const FilterParams filter, int point_blocks) {
  ptx::pdl_launch_dependents();
  const bool is_point = blockIdx.x < point_blocks;
  const int row = ((is_point ? blockIdx.x : blockIdx.x - point_blocks) * kThreads) + threadIdx.x;
  const BatchIds batch_ids = is_point ? params.batch_y : params.batch_x;
  const bool exists = row < batch_ids.rows;
  int first_point = 0;
  int points = 0;
  if (exists) {
    batch_ids.check(row);
    const Range batch_rows = find_rows(params.batch_y, batch_ids[row]);
    first_point = static_cast<int>(batch_rows.begin);
    points = static_cast<int>(batch_rows.size());
    if (is_point) {
      const int batch = points >= kMinFilteredPoints ? BatchStats::index(first_point) : kUnfiltered;
      if (filter.point_batches != nullptr) filter.point_batches[row] = batch;
    } else {
      filter.queries[row] = {.first_point = first_point,
                             .end_point = first_point + points,
                             .length = 0,
                             .min_score = kMaxThreshold,
                             .threshold = kMaxThreshold,
                             .candidates = 0};
      clear_fallback(filter.fallback, row);
    }
  }

  const bool starts_batch = is_point && points >= kMinFilteredPoints && row == first_point;
  for (uint32_t starts = __ballot_sync(kFullMask, starts_batch); starts != 0; starts &= starts - 1) {
    const int lane = __ffs(starts) - 1;
    sample_batch<T>(params, filter, warp_shuffle(first_point, lane), warp_shuffle(points, lane));
  }
}

}  // namespace

void launch_preprocess(Gpu device, const NearestParams& params, const FilterParams& filter) {
  const auto point_blocks =
      static_cast<int>(filter.point_batches != nullptr ? divide_up(filter.point_count, kThreads) : 1);
  const Grid grid{.blocks = point_blocks + divide_up(filter.query_count, kThreads), .threads = kThreads};
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, grid, preprocess<T>, params, filter, point_blocks);
  });
}

}  // namespace backreel::detail::gpu::nearest
