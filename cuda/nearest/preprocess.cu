#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/rows.cuh"
#include "cuda/primitives/ptx.cuh"

// Step 1 of a filtered search: checks the ids and finds each row's batch, a thread to a row, with y in the
// first blocks and x in the rest. The warp that has a batch's first point chooses its centre and scale.
namespace backreel::detail::gpu::nearest {
namespace {

constexpr int kThreads = 128;

// Enough to ignore two outliers. A poor centre or scale costs only time.
constexpr int kSamples = 9;

__device__ float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// The power of two that takes `spread` into [2, 4), which leaves room for rows hundreds of times as long. For
// inner products, whose error goes by the longest row, the room is less. It is never so small that a
// difference too large for f32 could be short enough to pack.
__device__ float scale_for(MetricId metric, uint32_t spread_bits) {
  constexpr int kBias = 127;
  if (metric == MetricId::cosine) return kCosineScale;
  if (spread_bits == 0) return 1;
  const int target = metric == MetricId::inner_product ? 7 : 1;
  const int exponent = target - (static_cast<int>(spread_bits >> 23) - kBias);
  return __int_as_float((kBias + max(min(exponent, 126), -110)) << 23);
}

// Steps of the golden ratio spread any run of positions evenly over the rows. They reach every row if they
// have no factor in common with the count. The warp tries 32 at a time.
__device__ uint32_t shuffling_stride(uint32_t points) {
  for (uint32_t first = __umulhi(points, 0x9e3779b9);; first += kWarpThreads) {
    uint32_t divisor = points;
    for (uint32_t rest = first + lane_index(); rest != 0;) {
      const uint32_t next = divisor % rest;
      divisor = rest;
      rest = next;
    }
    const uint32_t coprime = __ballot_sync(kFullMask, divisor == 1);
    if (coprime != 0) return first + __ffs(coprime) - 1;
  }
}

// Called by the whole warp. The centre is each feature's median of medians. A point's spread is the largest
// of the lanes' sums of its differences from that, which grows with its length and has no square to overflow.
// The batch's is the third largest of those.
template <bool IsEuclidean, class T>
__device__ void sample_batch(const NearestParams& params, const PackedPoints& packed, PointRange batch) {
  const int features = static_cast<int>(params.features);
  const MetricId metric = IsEuclidean ? MetricId::euclidean : params.metric;
  const auto sampled_row = [&](int i) {
    return batch.begin + (int64_t{batch.size()} * ((2 * i) + 1) / (2 * kSamples));
  };
  const T* samples[kSamples];
  float factors[kSamples];
  // Two lanes take each sample's norm.
  const double own_norm =
      metric != MetricId::cosine
          ? 1
          : row_norm<2>(Row<T>(params.y, sampled_row(lane_index() / 2 % kSamples), features));
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    samples[i] = static_cast<const T*>(params.y) + (sampled_row(i) * features);
    factors[i] = IsEuclidean ? 1 : warp_shuffle(__frcp_rn(static_cast<float>(own_norm)), 2 * i);
  }

  double squared_centre = 0;
  constexpr int kUnroll = 8;
  float spreads[kSamples] = {};
  for (int first = lane_index(); first < packed.columns(); first += kUnroll * kWarpThreads) {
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
      if (feature >= packed.columns()) break;
      const auto value = [&](int i) { return convert<float>(read[j][i]) * factors[i]; };
      const auto third = [&](int i) { return median(value(i), value(i + 3), value(i + 6)); };
      const float middle = median(third(0), third(1), third(2));
      const float centre = isfinite(middle) ? middle : 0;
      packed.centre(batch)[feature] = centre;
      squared_centre += double{centre} * centre;
      // fmaxf drops a NaN.
#pragma unroll
      for (int i = 0; i < kSamples; ++i) spreads[i] += fmaxf(fabsf(value(i) - centre), 0);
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
  // If most samples equal the centre, use the largest spread.
  BatchStats stats{.scale = scale_for(metric, largest[2] != 0 ? largest[2] : largest[0])};
  if (packed.is_shuffled) stats.stride = shuffling_stride(batch.size());
  if (metric == MetricId::inner_product) {
    const double centre =
        sqrt(warp_reduce<kWarpThreads>(squared_centre, [](double a, double b) { return a + b; }));
    stats.slack = static_cast<float>(0x1p-50 * (features + 2) * kProductQueryLength * stats.scale * centre);
  }
  if (lane_index() == 0) packed.stats[batch.batch_index()] = stats;
}

template <bool IsEuclidean, class T>
__global__ void __launch_bounds__(kThreads)
    preprocess(int point_blocks, const NearestParams params, const FilterParams filter) {
  pdl_sync();
  const bool is_point = blockIdx.x < point_blocks;
  const int row = ((is_point ? blockIdx.x : blockIdx.x - point_blocks) * kThreads) + threadIdx.x;
  const BatchIds batch_ids = is_point ? params.batch_y : params.batch_x;
  PointRange batch{};
  if (row < batch_ids.rows) {
    batch_ids.check(row);
    const Range rows = find_rows(params.batch_y, batch_ids[row]);
    batch = {static_cast<int>(rows.begin), static_cast<int>(rows.end)};
    // The whole of it, or L2 would have to fetch the rest.
    if (!is_point) filter.queries[row] = QueryState::at_start(batch, 0);
    if (is_point && filter.points.batches != nullptr) filter.points.batches[row] = batch;
  }

  const bool starts_batch = is_point && batch.is_filtered() && row == batch.begin;
  for (uint32_t starts = __ballot_sync(kFullMask, starts_batch); starts != 0; starts &= starts - 1) {
    const int lane = __ffs(starts) - 1;
    sample_batch<IsEuclidean, T>(params, filter.points,
                                 {warp_shuffle(batch.begin, lane), warp_shuffle(batch.end, lane)});
  }
}

}  // namespace

void launch_preprocess(Gpu device, const NearestParams& params, const FilterParams& filter) {
  const auto point_blocks =
      static_cast<int>(filter.points.batches != nullptr ? divide_up(filter.points.count, kThreads) : 1);
  const int64_t query_blocks = params.has_batches() ? divide_up(filter.query_count, kThreads) : 0;
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = point_blocks + query_blocks, .threads = kThreads, .pdl = true},
                params.metric == MetricId::euclidean ? preprocess<true, T> : preprocess<false, T>,
                point_blocks, params, filter);
  });
}

}  // namespace backreel::detail::gpu::nearest
