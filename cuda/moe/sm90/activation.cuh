#pragma once

#include <numbers>

#include "cuda/moe/sm90/row_epilogue.cuh"
#include "cuda/moe/sm90/schedule.h"
#include "ops/moe/activation_params.h"

// moe's activation and its gradient, as the `Rows` of a RowEpilogue.
namespace backreel::detail::gpu::moe_sm90 {

#ifndef H_DISTANCE
#define H_DISTANCE 3
#endif
#ifndef STORE
#define STORE(p, v) (*(p) = (v))
#endif
// As value_and_slope, to a few ulps of f32. An exact division is a call, which no wgmma may be in flight
// across.
template <ExpertFunction Function>
__device__ std::pair<float, float> approximate(float x) {
  if constexpr (Function == ExpertFunction::silu) {
    const float logistic = ptx::rcp(1 + ptx::ex2(-std::numbers::log2e_v<float> * x));
    const float value = x * logistic;
    return {value, fma(value, 1 - logistic, logistic)};
  } else if constexpr (Function == ExpertFunction::gelu) {
    constexpr float kDensityAtZero = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const float cdf = elementary::normal_cdf(x);
    return {x * cdf, fma(x * kDensityAtZero, ptx::ex2(-std::numbers::log2e_v<float> / 2 * x * x), cdf)};
  } else {
    return value_and_slope<Function>(x);
  }
}

// With a gate, a tile's boxes of features are in turn 64 of the gate's and the same 64 of up's. So a tile has
// both, and the GEMM has this many features.
constexpr int kInterleave = Box<Half>::kRows;

inline int64_t interleaved_features(const HiddenLayer& layer) {
  return is_gated(layer.function) ? 2 * round_up(layer.hidden, kInterleave) : layer.hidden;
}

// The matrices are indexed in vectors, by 32 bits, which makes an address one instruction.
constexpr int kVectorCount = Pack<Half>::kCount;

__device__ inline uint32_t in_vectors(int64_t elements) {
  return static_cast<uint32_t>(elements) / kVectorCount;
}

// Predicated, since a branch that splits a warp would cost the mainloop its uniform registers.
template <class T>
__device__ void store_if(bool condition, void* matrix, uint32_t vector,
                         const Pack<float, kVectorCount>& values) {
  const auto bits = bits_as<uint4>(rounded<T>(values));
  if (condition) STORE(static_cast<uint4*>(matrix) + vector, bits);
}

// Half a warp takes a row. A lane has a vector of the gate and the same of up, or else two of the row.
template <class T, ExpertFunction Function>
class ActivateRows {
 public:
  static constexpr int kRowsPerStep = 2;
  static constexpr int kRowsAhead = 0;

  template <class Gemm>
  __device__ explicit ActivateRows(const Gemm& gemm) : params_(gemm.epilogue) {}

  __device__ void begin(const Tile& tile, int first_row, int /*count*/) {
    const uint32_t first = in_vectors(kIsGated ? tile.row / 2 : tile.row);
    const uint32_t end = min(first + in_vectors(kIsGated ? tile.rows / 2 : tile.rows), hidden());
    column_ = first + (lane_index() % kRowLanes);
    vectors_left_ = static_cast<int>(end - column_);
    row_start_ = (first_row + (lane_index() / kRowLanes)) * hidden();
  }

  __device__ __forceinline__ void step(int index, int count, StagedRows<T> staged) {
    const int row = index + (lane_index() / kRowLanes);
    const int own = lane_index() % kRowLanes;
    constexpr int kBox = kInterleave / kVectorCount;
    const int place = kIsGated ? own + (own / kBox * kBox) : own;
    const RawPack<T> first = staged.load(row, place);
    const RawPack<T> second = staged.load(row, place + (kIsGated ? kBox : kRowLanes));
    const bool has_first = row < count && vectors_left_ > 0;
    const bool has_second = row < count && vectors_left_ > (kIsGated ? 0 : kRowLanes);

    // Nothing reads the pre-activation soon.
    uint4* const pre = static_cast<uint4*>(params_.pre);
    const uint32_t in_pre = (kIsGated ? 2 * row_start_ : row_start_) + column_;
    if (has_first && pre != nullptr) __stcs(pre + in_pre, first.bits);
    if (has_second && pre != nullptr) __stcs(pre + (in_pre + (kIsGated ? hidden() : kRowLanes)), second.bits);

    store_if<T>(has_first, params_.out, row_start_ + column_, activated(first, second));
    if constexpr (!kIsGated) {
      store_if<T>(has_second, params_.out, row_start_ + column_ + kRowLanes, activated(second, second));
    }
    row_start_ += kRowsPerStep * hidden();
  }

 private:
  static constexpr bool kIsGated = is_gated(Function);
  static constexpr int kRowLanes = kWarpThreads / kRowsPerStep;

  __device__ uint32_t hidden() const { return in_vectors(params_.layer.hidden); }

  static __device__ __forceinline__ Pack<float, kVectorCount> activated(RawPack<T> gate, RawPack<T> up) {
    Pack<float, kVectorCount> values;
#pragma unroll
    for (int i = 0; i < kVectorCount; ++i)
      values[i] = approximate<Function>(gate[i]).first * (kIsGated ? up[i] : 1);
    return values;
  }

  const ActivateParams& params_;
  uint32_t row_start_ = 0, column_ = 0;  // Of this lane, in the activation.
  int vectors_left_ = 0;                 // From its column to the tile's end.
};

// The weights' gradients are left in parts, one for this many features of each row.
constexpr int kFeaturesPerPart = kRowStep;

// A warp takes a row. Its pre-activation is loaded a step before its use, and brought to L2 before that.
template <class T, ExpertFunction Function>
class ActivateBackwardRows {
 public:
  static constexpr int kRowsPerStep = 1;
  static constexpr int kRowsAhead = 1;

  template <class Gemm>
  __device__ explicit ActivateBackwardRows(const Gemm& gemm)
      : params_(gemm.epilogue), sources_(gemm.sources), parts_(gemm.parts) {}

  __device__ __forceinline__ void begin(const Tile& tile, int first_row, int count) {
    is_in_tile_ = lane_index() * kVectorCount < tile.rows;
    column_ = in_vectors(tile.row) + (is_in_tile_ ? lane_index() : 0);  // The others read with the first.
    row_ = first_row - kRowsAhead;
#pragma unroll
    for (int ahead = 1; ahead < kPrefetchDistance; ++ahead) prefetch(ahead, ahead - kRowsAhead < count);
  }

  __device__ __forceinline__ void step(int index, int count, StagedRows<T> staged) {
    prefetch(kPrefetchDistance, index + kPrefetchDistance < count);
    if (index >= 0) differentiate(staged.load(index, lane_index()));
    ++row_;
    if (index + 1 < count) {
      weight_ = sources_[row_].weight;
      gate_.bits = __ldcs(pre() + in_pre(row_));
      if constexpr (kIsGated) up_.bits = __ldcs(pre() + (in_pre(row_) + hidden()));
    }
  }

 private:
  static constexpr bool kIsGated = is_gated(Function);
  static constexpr int kPrefetchDistance = H_DISTANCE;

  __device__ uint32_t hidden() const { return in_vectors(params_.layer.hidden); }
  __device__ uint32_t in_pre(uint32_t row) const { return (row * (kIsGated ? 2 : 1) * hidden()) + column_; }
  __device__ const uint4* pre() const { return static_cast<const uint4*>(params_.pre); }

  // Even lanes ask for the gate's sectors, and odd ones for up's.
  __device__ __forceinline__ void prefetch(int ahead, bool exists) const {
    const uint4* const vector = pre() + (in_pre(row_ + ahead) + (kIsGated ? lane_index() % 2 * hidden() : 0));
    if (H_DISTANCE > 1 && exists) ptx::prefetch_l2(vector);
  }

  __device__ __forceinline__ void differentiate(RawPack<T> products) const {
    Pack<float, kVectorCount> of_gate, of_up, weighted;
    float of_weight = 0;
#pragma unroll
    for (int i = 0; i < kVectorCount; ++i) {
      const ActivationGradients<float> grads(products[i], weight_, approximate<Function>(gate_[i]),
                                             kIsGated ? up_[i] : 1);
      of_gate[i] = grads.of_gate;
      of_up[i] = grads.of_up;
      weighted[i] = grads.weighted;
      of_weight = fma(products[i], grads.activation, of_weight);
    }
    constexpr int kLanesPerPart = kFeaturesPerPart / kVectorCount;
    of_weight =
        warp_reduce<kLanesPerPart>(is_in_tile_ ? of_weight : 0, [](float a, float b) { return a + b; });

    const bool has_grad_pre = is_in_tile_ && params_.grad_pre != nullptr;
    store_if<T>(has_grad_pre, params_.grad_pre, in_pre(row_), of_gate);
    if constexpr (kIsGated) store_if<T>(has_grad_pre, params_.grad_pre, in_pre(row_) + hidden(), of_up);
    store_if<T>(is_in_tile_ && params_.weighted != nullptr, params_.weighted, (row_ * hidden()) + column_,
                weighted);
    float* const part = parts_ + ((column_ / kLanesPerPart * static_cast<uint32_t>(params_.count)) + row_);
    if (is_in_tile_ && lane_index() % kLanesPerPart == 0) *part = of_weight;
  }

  const ActivateBackwardParams& params_;
  const RowSource* const& sources_;
  float* const& parts_;  // [parts, rows].
  bool is_in_tile_ = false;
  uint32_t row_ = 0, column_ = 0;
  float weight_ = 0;
  RawPack<T> gate_{}, up_{};
};

}  // namespace backreel::detail::gpu::moe_sm90
