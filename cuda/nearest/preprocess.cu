// The first step of a filtered search: it checks the ids, finds each row's batch, and chooses the frames.
#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/fallback.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/primitives/ptx.cuh"

namespace backreel::detail::gpu::search {
namespace {

constexpr int kSurveyThreads = 128;

// A frame comes from so many points, and ignores two wild ones. A poor frame costs only time.
constexpr int kSamples = 9;

__device__ float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// The power of two that takes `spread` into [2, 4), which leaves room for rows hundreds of times as long.
// It is never so small that a difference too large for f32 could be short enough to pack.
__device__ float scale_for(uint32_t spread_bits) {
  constexpr int kBias = 127;
  const int exponent = 1 - (static_cast<int>(spread_bits >> 23) - kBias);
  return __int_as_float((kBias + max(min(exponent, 126), -110)) << 23);
}

// By a whole warp. The centre is each feature's median of medians. A point's spread is its largest difference
// from that, and the batch's is the third largest of those.
template <class T>
__device__ void choose_frame(const NearestParams& params, const FilterJob& job, int first_point, int points) {
  const int frame = Frame::of_batch_at(first_point);
  const int features = static_cast<int>(params.features);
  const T* samples[kSamples];
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const int64_t point = first_point + (int64_t{points} * ((2 * i) + 1) / (2 * kSamples));
    samples[i] = static_cast<const T*>(params.y) + (point * features);
  }

  constexpr int kAtOnce = 8;
  float spreads[kSamples] = {};
  for (int first = lane_index(); first < job.columns(); first += kAtOnce * kWarpThreads) {
    T read[kAtOnce][kSamples];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int feature = first + (j * kWarpThreads);
#pragma unroll
      for (int i = 0; i < kSamples; ++i) read[j][i] = feature < features ? samples[i][feature] : T{};
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int feature = first + (j * kWarpThreads);
      if (feature >= job.columns()) break;
      const auto value = [&](int i) { return convert<float>(read[j][i]); };
      const auto third = [&](int i) { return median(value(i), value(i + 3), value(i + 6)); };
      const float middle = median(third(0), third(1), third(2));
      const float centre = isfinite(middle) ? middle : 0;
      job.centre(frame)[feature] = centre;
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
  // Where most points are the same, the others must do. Where all that were seen are, a scale of 1 must.
  const uint32_t spread = largest[2] != 0 ? largest[2] : largest[0];
  if (lane_index() == 0) job.frames[frame] = {.scale = spread != 0 ? scale_for(spread) : 1, .radius = 0};
}

// A thread takes a row: the first blocks those of y, and the rest those of x.
template <class T>
__global__ void __launch_bounds__(kSurveyThreads)
    survey(const NearestParams params, const FilterJob job, int point_blocks) {
  ptx::pdl_launch_dependents();
  const bool is_point = blockIdx.x < point_blocks;
  const int row = ((is_point ? blockIdx.x : blockIdx.x - point_blocks) * kSurveyThreads) + threadIdx.x;
  const BatchIds own = is_point ? params.batch_y : params.batch_x;
  const bool exists = row < own.rows;
  int first_point = 0;
  int points = 0;
  if (exists) {
    own.check(row);
    const Range batch = find_rows(params.batch_y, own[row]);
    first_point = static_cast<int>(batch.begin);
    points = static_cast<int>(batch.size());
    if (is_point) {
      const int frame = points >= kMinFilteredPoints ? Frame::of_batch_at(first_point) : kNoFrame;
      if (job.point_frames != nullptr) job.point_frames[row] = frame;
    } else {
      job.queries[row] = {.first_point = first_point,
                          .end_point = first_point + points,
                          .length = 0,
                          .least_score = kHighestBar,
                          .bar = kHighestBar,
                          .candidates = 0};
      clear_leftovers(job.leftovers, row);
    }
  }

  const bool starts_frame = is_point && points >= kMinFilteredPoints && row == first_point;
  for (uint32_t starts = __ballot_sync(kFullMask, starts_frame); starts != 0; starts &= starts - 1) {
    const int lane = __ffs(starts) - 1;
    choose_frame<T>(params, job, warp_shuffle(first_point, lane), warp_shuffle(points, lane));
  }
}

}  // namespace

void launch_survey(Gpu device, const NearestParams& params, const FilterJob& job) {
  const auto point_blocks =
      static_cast<int>(job.point_frames != nullptr ? divide_up(job.point_count, kSurveyThreads) : 1);
  const Grid grid{.blocks = point_blocks + divide_up(job.query_count, kSurveyThreads),
                  .threads = kSurveyThreads};
  visit_among<float, BFloat16, Half>(
      params.dtype, [&]<class T>() { launch_grid(device, grid, survey<T>, params, job, point_blocks); });
}

}  // namespace backreel::detail::gpu::search
