#pragma once

#include <numbers>

#include "cuda/moe/sm90/row_epilogue.cuh"
#include "cuda/moe/sm90/schedule.h"
#include "ops/moe/activation_params.h"

// moe's activation and its gradient, as the `Rows` of a RowEpilogue.
namespace backreel::detail::gpu::moe_sm90 {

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

template <class T, class Void>
__device__ T* element(Void* matrix, int width, int row, int column) {
  return ptx::mad_wide(row, width * sizeof(T), static_cast<T*>(matrix) + column);
}

// Predicated, since a branch that splits a warp would cost the mainloop its uniform registers. With
// `Streams` it is st.global.cs, for what nothing will read soon.
template <bool Streams = false, class T, int Count>
__device__ void store_if(bool condition, T* first, const Pack<T, Count>& pack) {
  using Bits = std::conditional_t<sizeof(pack) == sizeof(uint4), uint4, uint2>;
  const auto bits = bits_as<Bits>(pack);
  if (condition)
    Streams ? __stcs(reinterpret_cast<Bits*>(first), bits) : __stwb(reinterpret_cast<Bits*>(first), bits);
}

template <class T>
class ActivateRows {
 public:
  template <class Gemm>
  __device__ explicit ActivateRows(const Gemm& gemm) : params_(gemm.epilogue) {}

  __device__ void begin(const Tile& tile, int /*first_row*/, int /*end_row*/) {
    const int in_tile = lane_index() * Pack<T>::kCount;
    const int column = (tile.row + in_tile) >> (is_gated(params_.layer.function) ? 1 : 0);
    column_ = in_tile < tile.rows && column < params_.layer.hidden ? column : -1;
  }

  __device__ __forceinline__ void on_row(int row, int /*end_row*/, int /*index*/, StagedRow<T> staged) const {
    visit_function(params_.layer.function, [&]<ExpertFunction Function>() {
      constexpr bool kIsGated = is_gated(Function);
      constexpr int kCount = Pack<T>::kCount / (kIsGated ? 2 : 1);
      const int hidden = static_cast<int>(params_.layer.hidden);
      const int own = lane_index() * kCount;
      const int place = kIsGated ? own + (own / kInterleave * kInterleave) : own;
      const auto gate = staged.template load<kCount>(place);
      const auto up = kIsGated ? staged.template load<kCount>(place + kInterleave) : gate;

      const auto gates = widened(gate);
      auto values = widened(up);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = approximate<Function>(gates[i]).first * (kIsGated ? values[i] : 1);
      }
      T* const pre = element<T>(params_.pre, kIsGated ? 2 * hidden : hidden, row, column_);
      const bool keeps = column_ >= 0 && params_.pre != nullptr;
      store_if<true>(keeps, pre, gate);
      if constexpr (kIsGated) store_if<true>(keeps, pre + hidden, up);
      store_if(column_ >= 0, element<T>(params_.out, hidden, row, column_), rounded<T>(values));
    });
  }

 private:
  const ActivateParams& params_;
  int column_ = -1;  // This lane's first of the hidden layer, if it has any.
};

// The weights' gradients are left in parts, one for this many features of each row.
constexpr int kFeaturesPerPart = kRowStep;

// A row's pre-activation is loaded a step before its use, and brought to L2 before that.
template <class T>
class ActivateBackwardRows {
 public:
  template <class Gemm>
  __device__ explicit ActivateBackwardRows(const Gemm& gemm)
      : params_(gemm.epilogue), sources_(gemm.gathered.sources), parts_(gemm.parts) {}

  __device__ __forceinline__ void begin(const Tile& tile, int first_row, int end_row) {
    if (first_row >= end_row) return;
    const int in_tile = lane_index() * kCount;
    is_in_tile_ = in_tile < tile.rows;
    column_ = tile.row + (is_in_tile_ ? in_tile : 0);  // A lane past the end reads with the first.
    load(first_row);
    weights_ = sources_[min(first_row + lane_index(), end_row - 1)].weight;
#pragma unroll
    for (int ahead = 1; ahead < kPrefetchDistance; ++ahead) prefetch(first_row + ahead, end_row);
  }

  __device__ __forceinline__ void on_row(int row, int end_row, int index, StagedRow<T> staged) {
    const float weight = warp_shuffle(weights_, index);
    const auto products = bits_as<RawPack<T>>(staged.template load<kCount>(lane_index() * kCount));
    const RawPack<T> gate = gate_;
    const RawPack<T> up = up_;
    if (row + 1 < end_row) load(row + 1);
    prefetch(row + kPrefetchDistance, end_row);

    float of_weight = 0;
    visit_function(params_.layer.function, [&]<ExpertFunction Function>() {
      Pack<float, kCount> of_gate, of_up, weighted;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const ActivationGradients<float> grads(products[i], weight, approximate<Function>(gate[i]),
                                               is_gated(Function) ? up[i] : 1);
        of_gate[i] = grads.of_gate;
        of_up[i] = grads.of_up;
        weighted[i] = grads.weighted;
        of_weight += grads.of_weight;
      }
      T* const grad_pre = element<T>(params_.grad_pre, pre_width(), row, column_);
      const bool has_grad_pre = is_in_tile_ && params_.grad_pre != nullptr;
      store_if(has_grad_pre, grad_pre, rounded<T>(of_gate));
      if constexpr (is_gated(Function)) store_if(has_grad_pre, grad_pre + hidden(), rounded<T>(of_up));
      store_if(is_in_tile_ && params_.weighted != nullptr,
               element<T>(params_.weighted, hidden(), row, column_), rounded<T>(weighted));
    });
    if (parts_ == nullptr) return;
    constexpr int kLanesPerPart = kFeaturesPerPart / kCount;
    of_weight =
        warp_reduce<kLanesPerPart>(is_in_tile_ ? of_weight : 0, [](float a, float b) { return a + b; });
    float* const part = &parts_[(column_ / kFeaturesPerPart * params_.count) + row];
    if (is_in_tile_ && lane_index() % kLanesPerPart == 0) *part = of_weight;
  }

 private:
  static constexpr int kCount = Pack<T>::kCount;
  static constexpr int kPrefetchDistance = 3;

  __device__ int hidden() const { return static_cast<int>(params_.layer.hidden); }
  __device__ int pre_width() const { return static_cast<int>(params_.layer.pre_width()); }
  __device__ const T* pre(int row) const { return element<const T>(params_.pre, pre_width(), row, column_); }

  __device__ __forceinline__ void load(int row) {
    gate_ = RawPack<T>::load_cs(pre(row));
    if (is_gated(params_.layer.function)) up_ = RawPack<T>::load_cs(pre(row) + hidden());
  }

  // Even lanes ask for the gate's sectors, and odd ones for up's.
  __device__ __forceinline__ void prefetch(int row, int end_row) const {
    if (row < end_row) ptx::prefetch_l2(pre(row) + (lane_index() % 2 * (pre_width() - hidden())));
  }

  const ActivateBackwardParams& params_;
  const RowSource* const& sources_;
  float* const& parts_;  // [parts, rows], or null.
  bool is_in_tile_ = false;
  int column_ = 0;
  float weights_ = 0;  // Lane i has that of the warp's row i.
  RawPack<T> gate_{}, up_{};
};

}  // namespace backreel::detail::gpu::moe_sm90
