#pragma once

#include <cfloat>

#include "cuda/attention/sm80/tile.cuh"

namespace backreel::detail::gpu::attention_sm80 {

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

  // Turns scores into weights, and keeps `out` at their scale.
  template <int Keys, int Width>
  __device__ void update(Accumulator<Rows, Keys>& scores, Accumulator<Rows, Width>& out) {
    float top[kOwnRows] = {};
    scores.for_each_pair([&](int i, int j, const float* two) {
      top[i] = j == 0 ? fmaxf(two[0], two[1]) : fmaxf(top[i], fmaxf(two[0], two[1]));
    });
    bool has_passed = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) has_passed |= passes(top[i], i);
    if (__any_sync(kFullMask, has_passed)) rescale(top, out);

    float part[kOwnRows] = {};
    scores.for_each_pair([&](int i, int j, float* two) {
      two[0] = ptx::ex2(fmaf(two[0] - max_[i], scale_, kBias));
      two[1] = ptx::ex2(fmaf(two[1] - max_[i], scale_, kBias));
      part[i] = j == 0 ? two[0] + two[1] : part[i] + (two[0] + two[1]);
    });
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sum_[i] += part[i];
  }

  __device__ float max(int i) const { return max_[i]; }
  // What brings weights under an earlier max to the present one.
  __device__ float correction(float earlier_max, int i) const {
    return ptx::ex2((earlier_max - max_[i]) * scale_);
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

  // Divides `out` by the sums, which are then whole.
  template <int Width>
  __device__ void finish(Accumulator<Rows, Width>& out) {
    float inverse[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      sum_[i] = warp_reduce<4>(sum_[i], [](float a, float b) { return a + b; });
      inverse[i] = __fdividef(1, sum_[i]);
    }
    out.for_each_pair([&](int i, int /*j*/, float* two) {
      two[0] = sum_[i] == 0 ? 0 : two[0] * inverse[i];
      two[1] = sum_[i] == 0 ? 0 : two[1] * inverse[i];
    });
  }
  __device__ float sum(int i) const { return sum_[i] * (1.0F / (1 << kBias)); }

 private:
  __device__ bool passes(float score, int i) const { return (score - max_[i]) * scale_ > kSlack; }

  // Row by row, so that no row's bits depend on another's scores.
  template <int Width>
  __device__ void rescale(float (&top)[kOwnRows], Accumulator<Rows, Width>& out) {
    float factor[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float earlier_max = max_[i];
      top[i] = warp_reduce<4>(top[i], [](float a, float b) { return fmaxf(a, b); });
      if (passes(top[i], i)) max_[i] = top[i];
      factor[i] = correction(earlier_max, i);
      sum_[i] *= factor[i];
    }
    out.for_each_pair([&](int i, int /*j*/, float* two) {
      two[0] *= factor[i];
      two[1] *= factor[i];
    });
  }

  float scale_;
  float max_[kOwnRows];
  float sum_[kOwnRows] = {};  // Of this lane's columns.
};

}  // namespace backreel::detail::gpu::attention_sm80
