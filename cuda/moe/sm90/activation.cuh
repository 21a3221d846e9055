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

// The matrices are indexed in vectors, by 32 bits, which makes an address one instruction.
constexpr int kVectorCount = Pack<Half>::kCount;

__device__ inline uint32_t in_vectors(int64_t elements) {
  return static_cast<uint32_t>(elements) / kVectorCount;
}

template <class T>
__device__ uint4 rounded_bits(const Pack<float, kVectorCount>& values) {
  return bits_as<uint4>(rounded<T>(values));
}

// Every lane computes the value and its address, which leaves a predicated store. A branch that splits a warp
// would cost the mainloop its uniform registers.
template <class Value>
__device__ void store_if(bool condition, void* array, uint32_t index, Value value) {
  Value* const address = static_cast<Value*>(array) + index;
  if (condition) *address = value;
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

    store_if(has_first, params_.out, row_start_ + column_, activated(first, second));
    if constexpr (!kIsGated) {
      store_if(has_second, params_.out, row_start_ + column_ + kRowLanes, activated(second, second));
    }
    row_start_ += kRowsPerStep * hidden();
  }

 private:
  static constexpr bool kIsGated = is_gated(Function);
  static constexpr int kRowLanes = kWarpThreads / kRowsPerStep;

  __device__ uint32_t hidden() const { return in_vectors(params_.layer.hidden); }

  static __device__ __forceinline__ uint4 activated(RawPack<T> gate, RawPack<T> up) {
    Pack<float, kVectorCount> values;
#pragma unroll
    for (int i = 0; i < kVectorCount; ++i) {
      values[i] = approximate<Function>(gate[i]).first * (kIsGated ? up[i] : 1);
    }
    return rounded_bits<T>(values);
  }

  const ActivateParams& params_;
  uint32_t row_start_ = 0, column_ = 0;  // Of this lane, in the activation.
  int vectors_left_ = 0;                 // From its column to the tile's end.
};

// The weights' gradients are left in parts, one for this many features of each row.
constexpr int kFeaturesPerPart = kRowStep;

// A warp takes a row, and a lane loads one vector of the gate and one of up. Without a gate half a warp does,
// and a lane loads two of the row. They are loaded a step before their use, and brought to L2 before that.
template <class T, ExpertFunction Function>
class ActivateBackwardRows {
  static constexpr bool kIsGated = is_gated(Function);

 public:
  static constexpr int kRowsPerStep = kIsGated ? 1 : 2;
  static constexpr int kRowsAhead = kRowsPerStep;

  template <class Gemm>
  __device__ explicit ActivateBackwardRows(const Gemm& gemm)
      : params_(gemm.epilogue), sources_(gemm.sources), parts_(gemm.parts) {}

  __device__ __forceinline__ void begin(const Tile& tile, int first_row, int count) {
    column_ = in_vectors(tile.row) + place();
    vectors_left_ = static_cast<int>(in_vectors(tile.rows)) - place();
    row_ = first_row + own_row() - kRowsAhead;
#pragma unroll
    for (int ahead = kRowsAhead; ahead < kPrefetchDistance; ahead += kRowsPerStep) {
      prefetch(ahead, own_row() + ahead - kRowsAhead < count);
    }
  }

  __device__ __forceinline__ void step(int index, int count, StagedRows<T> staged) {
    const int own = index + own_row();
    // The loads come first: ptxas makes the mainloop wait for any that are still in flight when this returns.
    const Inputs in = next_;
    load_next(own + kRowsPerStep < count);
    prefetch(kPrefetchDistance, own + kPrefetchDistance < count);
    if (index >= 0) {
      float of_weight = 0;
#pragma unroll
      for (int i = 0; i < kRowsPerStep; ++i) {
        const int offset = i * kLanesPerPart;
        of_weight +=
            differentiate(staged.load(own, place() + offset), in, i, own < count && offset < vectors_left_);
      }
      of_weight = warp_reduce<kLanesPerPart>(of_weight, [](float a, float b) { return a + b; });
      store_if(parts_ != nullptr && own < count && vectors_left_ > 0 && lane_index() % kLanesPerPart == 0,
               parts_, (column_ / kPartVectors * static_cast<uint32_t>(params_.count)) + row_, of_weight);
    }
    row_ += kRowsPerStep;
  }

 private:
  static constexpr int kRowLanes = kWarpThreads / kRowsPerStep;
  static constexpr int kPartVectors = kFeaturesPerPart / kVectorCount;
  static constexpr int kLanesPerPart = kPartVectors / kRowsPerStep;
  static constexpr int kPrefetchDistance = 3 * kRowsPerStep;

  struct Inputs {
    RawPack<T> vectors[2];
    float weight;
  };

  static __device__ int own_row() { return lane_index() / kRowLanes; }
  // Of this lane's first vector, in the tile.
  static __device__ int place() {
    return (lane_index() % kRowLanes / kLanesPerPart * kPartVectors) + (lane_index() % kLanesPerPart);
  }

  __device__ uint32_t hidden() const { return in_vectors(params_.layer.hidden); }
  __device__ uint32_t second() const { return kIsGated ? hidden() : kLanesPerPart; }
  __device__ uint32_t in_pre(uint32_t row) const { return (row * (kIsGated ? 2 : 1) * hidden()) + column_; }
  __device__ const uint4* pre() const { return static_cast<const uint4*>(params_.pre); }

  __device__ __forceinline__ void load_next(bool exists) {
    const auto load_if = [](bool condition, auto& value, const auto* address) {
      if (condition) value = __ldcs(address);
    };
    const uint32_t row = row_ + kRowsPerStep;
    load_if(exists, next_.weight, &sources_[row].weight);
    load_if(exists && vectors_left_ > 0, next_.vectors[0].bits, pre() + in_pre(row));
    load_if(exists && vectors_left_ > (kIsGated ? 0 : kLanesPerPart), next_.vectors[1].bits,
            pre() + (in_pre(row) + second()));
  }

  // Two lanes share a sector, so odd ones ask for the second vector's.
  __device__ __forceinline__ void prefetch(int ahead, bool exists) const {
    const uint4* const vector = pre() + (in_pre(row_ + ahead) + (lane_index() % 2 * second()));
    if (exists && vectors_left_ > (kIsGated ? 0 : kLanesPerPart)) ptx::prefetch_l2(vector);
  }

  // For one of this lane's vectors of products. Returns its part of the weight's gradient.
  __device__ __forceinline__ float differentiate(RawPack<T> products, const Inputs& in, int vector,
                                                 bool exists) const {
    const int offset = vector * kLanesPerPart;
    Pack<float, kVectorCount> of_gate, of_up, weighted;
    float of_weight = 0;
#pragma unroll
    for (int i = 0; i < kVectorCount; ++i) {
      const ActivationGradients<float> grads(products[i], in.weight,
                                             approximate<Function>(in.vectors[vector][i]),
                                             kIsGated ? in.vectors[1][i] : 1);
      of_gate[i] = grads.of_gate;
      of_up[i] = grads.of_up;
      weighted[i] = grads.weighted;
      of_weight = fma(products[i], grads.activation, of_weight);
    }
    const bool has_grad_pre = exists && params_.grad_pre != nullptr;
    store_if(has_grad_pre, params_.grad_pre, in_pre(row_) + offset, rounded_bits<T>(of_gate));
    if constexpr (kIsGated)
      store_if(has_grad_pre, params_.grad_pre, in_pre(row_) + hidden(), rounded_bits<T>(of_up));
    store_if(exists && params_.weighted != nullptr, params_.weighted, (row_ * hidden()) + column_ + offset,
             rounded_bits<T>(weighted));
    return exists ? of_weight : 0;
  }

  const ActivateBackwardParams& params_;
  const RowSource* const& sources_;
  float* const& parts_;  // [parts, rows], or null.
  uint32_t row_ = 0, column_ = 0;
  int vectors_left_ = 0;  // From this lane's column to the tile's end.
  Inputs next_ = {};
};

}  // namespace backreel::detail::gpu::moe_sm90
