#pragma once

#include <cfloat>

#include "cuda/attention/results.cuh"
#include "cuda/attention/tile.cuh"
#include "cuda/primitives/promotion.cuh"

namespace backreel::detail::gpu::attention_parts {

// A row's token in its sequence, and its head.
struct RowPlace {
  bool exists;
  int token, head;
};

// The running max and sum of a warp's rows. As in FlashAttention-4 the max is lazy: it follows a row only
// once a score has passed it by much, so that the output is seldom rescaled.
template <class T, int Rows>
class OnlineSoftmax {
 public:
  static constexpr int kOwnRows = Rows / 8;
  // A weight may reach 2^kSlack. In f16 all are times 2^kBias too, which keeps small ones from underflowing.
  static constexpr int kSlack = 8, kBias = std::is_same_v<T, Half> ? 7 : 0;

  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {
    for (float& value : max_) value = -FLT_MAX;
  }

  // Turns scores into weights. If a max moves, it calls rescale(factors) for the output so far.
  template <int Keys>
  __device__ __forceinline__ void update(Accumulator<Rows, Keys>& scores, const auto& rescale) {
    float top[kOwnRows] = {};
    scores.for_each_pair([&](int i, int j, const float* two) {
      top[i] = j == 0 ? fmaxf(two[0], two[1]) : fmaxf(top[i], fmaxf(two[0], two[1]));
    });
    bool is_unusual = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) is_unusual |= passes(top[i], i) || !is_foldable(max_[i], scale_);
    if (__any_sync(kFullMask, is_unusual)) {
      follow(top, rescale);
      subtract_large_max(scores);
    }

    float offset[kOwnRows];
    float part[kOwnRows] = {};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      offset[i] = fmaf(is_foldable(max_[i], scale_) ? -max_[i] : 0, scale_, kBias);
    scores.for_each_pair([&](int i, int j, float* two) {
      two[0] = ptx::ex2(fmaf(two[0], scale_, offset[i]));
      two[1] = ptx::ex2(fmaf(two[1], scale_, offset[i]));
      part[i] = j == 0 ? two[0] + two[1] : part[i] + (two[0] + two[1]);
    });
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sum_[i] += part[i];
  }

  // Runs mainloop(length) over all of `total`, with the output promoted after each `Interval` of it.
  template <int Interval, int Width>
  __device__ __forceinline__ void accumulate(int total, Accumulator<Rows, Width>& out, const auto& mainloop) {
    volatile float promoted_max[kOwnRows];
    const auto stretch = [&](int length) __attribute__((always_inline)) {
      out = {};
      if (total > Interval) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) promoted_max[i] = max_[i];
      }
      mainloop(length);
    };
    accumulate_with_promotion<Interval>(total, out.values, stretch, [&](float promoted, int index) {
      const int i = Accumulator<Rows, Width>::own_row_of(index);
      return promoted * correction(promoted_max[i], i);
    });
  }

  // For warps that had the same rows and different keys: the first takes on the others' sums and outputs.
  template <int Warps, int Width>
  __device__ void merge_warps(Accumulator<Rows, Width>& out, void* shared_memory) {
    struct Exchange {
      float max[Warps][kOwnRows][kWarpThreads], sum[Warps][kOwnRows][kWarpThreads];
      float2 out[Warps][kOwnRows][Width / 8][kWarpThreads];
    };
    auto& exchange = *static_cast<Exchange*>(shared_memory);
    const int lane = lane_index();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      exchange.max[warp_index()][i][lane] = max_[i];
      exchange.sum[warp_index()][i][lane] = sum_[i];
    }
    out.for_each_pair(
        [&](int i, int j, const float* two) { exchange.out[warp_index()][i][j][lane] = {two[0], two[1]}; });
    __syncthreads();
    if (warp_index() > 0) return;

#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      for (int warp = 1; warp < Warps; ++warp) max_[i] = fmaxf(max_[i], exchange.max[warp][i][lane]);
      sum_[i] = 0;
    }
    out = {};
#pragma unroll 1
    for (int warp = 0; warp < Warps; ++warp) {
      float factor[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        factor[i] = correction(exchange.max[warp][i][lane], i);
        sum_[i] = fmaf(factor[i], exchange.sum[warp][i][lane], sum_[i]);
      }
      out.for_each_pair([&](int i, int j, float* two) {
        const float2 other = exchange.out[warp][i][j][lane];
        two[0] = fmaf(factor[i], other.x, two[0]);
        two[1] = fmaf(factor[i], other.y, two[1]);
      });
    }
  }

  // Completes the sums, and gives their inverses, or 0 for a row with no weight.
  __device__ void finish(float (&inverse)[kOwnRows]) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      sum_[i] = warp_reduce<4>(sum_[i], [](float a, float b) { return a + b; });
      inverse[i] = sum_[i] == 0 ? 0 : __fdividef(1, sum_[i]);
    }
  }

  // Once finished.
  __device__ SoftmaxStatistics<float> statistics(int i) const {
    return {sum_[i] == 0 ? 0 : max_[i], sum_[i] * (1.0F / (1 << kBias))};
  }

  // Divides `out` by the sums, and stores it and the statistics. The warp's row `row` is at place_of(row).
  template <int Width>
  __device__ void store(const AttentionParams& params, const ForwardSchedule& schedule, const QueryTile& tile,
                        Accumulator<Rows, Width>& out, SharedTile<T, Width> staging, const auto& place_of) {
    using Output = Accumulator<Rows, Width>;
    float inverse[kOwnRows];
    finish(inverse);
    out.for_each_pair([&](int i, int /*j*/, float* two) {
      two[0] = sum_[i] == 0 ? 0 : two[0] * inverse[i];
      two[1] = sum_[i] == 0 ? 0 : two[1] * inverse[i];
    });
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const RowPlace place = place_of(Output::row(i));
      if (!place.exists) continue;
      const RowResult<float> result(params, schedule, tile, place.token, place.head);
      if (Output::column(0) == 0) result.store_statistics(statistics(i).max, statistics(i).sum);
      if (result.partial == nullptr) continue;
#pragma unroll
      for (int j = 0; j < Output::kOwnPairs; ++j) {
        if (Output::column(j) >= params.value_width) continue;
        *reinterpret_cast<float2*>(result.partial + Output::column(j)) = {out.pair(i, j)[0],
                                                                          out.pair(i, j)[1]};
      }
    }
    if (schedule.splits > 1) return;
    T* const first = tile.problem.at<T>(params.out, 0, 0);
    staging.store_through(out, params.value_width, [&](int row) {
      const RowPlace place = place_of(row);
      return place.exists
                 ? first + (place.token * params.out.token_stride) + (place.head * params.out.head_stride)
                 : nullptr;
    });
  }

 private:
  // What brings weights under an earlier max to the present one.
  __device__ float correction(float earlier_max, int i) const {
    return ptx::ex2((earlier_max - max_[i]) * scale_);
  }
  __device__ bool passes(float score, int i) const { return (score - max_[i]) * scale_ > kSlack; }

  // Row by row, so that no row's bits depend on another's scores.
  __device__ __forceinline__ void follow(float (&top)[kOwnRows], const auto& rescale) {
    float factor[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float earlier_max = max_[i];
      top[i] = warp_reduce<4>(top[i], [](float a, float b) { return fmaxf(a, b); });
      if (passes(top[i], i)) max_[i] = top[i];
      factor[i] = correction(earlier_max, i);
      sum_[i] *= factor[i];
    }
    rescale(factor);
  }

  template <int Keys>
  __device__ void subtract_large_max(Accumulator<Rows, Keys>& scores) const {
    bool has_large = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) has_large |= !is_foldable(max_[i], scale_);
    if (!__any_sync(kFullMask, has_large)) return;
    scores.for_each_pair([&](int i, int /*j*/, float* two) {
      const float large = is_foldable(max_[i], scale_) ? 0 : max_[i];
      two[0] -= large;
      two[1] -= large;
    });
  }

  float scale_;
  float max_[kOwnRows];
  float sum_[kOwnRows] = {};  // Of this lane's columns.
};

}  // namespace backreel::detail::gpu::attention_parts
