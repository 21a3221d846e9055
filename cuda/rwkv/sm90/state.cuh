#pragma once

#include <cstring>

#include "cuda/rwkv/sm90/chunk.cuh"

namespace backreel::detail::gpu::rwkv_sm90 {

// The state or its gradient, transposed so that it can be the left operand: rows are V, and columns are K.
//
// Users see it as [K, V]. Between chunks a state of the full width lies in the order of its registers, which
// takes a quarter of the loads and stores.
struct State {
  ptx::Accumulator<kWidth> values;

  // Null stands for zeros. Another SM may have written it, so the loads bypass L1.
  __device__ __forceinline__ void load(const Rwkv7Params& params, const float* from, bool is_between_chunks) {
    if (is_between_chunks && is_full_width(params)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 4) {
        const float4 vector = __ldcg(reinterpret_cast<const float4*>(from) + vector_of(i));
        std::memcpy(values + i, &vector, sizeof(vector));
      }
    } else {
#pragma unroll
      for (float& value : values) value = 0;
      if (from == nullptr) return;
      for_each_element(params, from, [&](int i, const float* element) { values[i] = __ldcg(element); });
    }
  }

  __device__ __forceinline__ void store(const Rwkv7Params& params, float* to, bool is_between_chunks) const {
    if (is_between_chunks && is_full_width(params)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 4) {
        __stcg(reinterpret_cast<float4*>(to) + vector_of(i),
               float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
      }
    } else {
      __syncthreads();  // Other warps may still be reading these bytes, in the other order.
      for_each_element(params, to, [&](int i, float* element) { *element = values[i]; });
    }
  }

 private:
  static __device__ bool is_full_width(const Rwkv7Params& params) {
    return params.width == kWidth && params.value_width == kWidth;
  }

  static __device__ unsigned vector_of(int i) { return threadIdx.x + (i / 4 * kWarpgroupThreads); }

  template <class Float, class Body>
  static __device__ __forceinline__ void for_each_element(const Rwkv7Params& params, Float* state,
                                                          const Body& body) {
    const int width = unhoisted(static_cast<int>(params.width));
    const int value_width = unhoisted(static_cast<int>(params.value_width));
    Float* column = state + ((first_column() * value_width) + first_row());
#pragma unroll
    for (int first = 0; first < kWidth / 2 && 2 * first < width; first += 4, column += 8 * value_width) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first_row() + row_step(i) < value_width)
          body(first + i, column + (column_step(i) * value_width) + row_step(i));
      }
    }
  }
};

}  // namespace backreel::detail::gpu::rwkv_sm90
