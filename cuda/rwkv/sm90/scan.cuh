#pragma once

#include "cuda/rwkv/sm90/chunk.cuh"

// Scans along a chunk's tokens, within aligned blocks of tokens that double in size at each level.
namespace backreel::detail::gpu::rwkv_sm90 {

// Calls body<Size>() for the sizes 1, 2, 4 and so on below End.
template <int End = kTokens, int Size = 1, class Body>
__device__ __forceinline__ void for_each_level(const Body& body) {
  if constexpr (Size < End) {
    body.template operator()<Size>();
    for_each_level<End, 2 * Size>(body);
  }
}

// Whether an element's token is in the later of the two blocks of this size that merge next.
template <int Size>
__device__ bool is_later(int i) {
  return Size == 2 || Size == 4 ? (lane_index() & (Size / 2)) != 0 : (i & (Size == 1 ? 1 : Size / 2)) != 0;
}

struct Product {
  static constexpr float kIdentity = 1;
  __device__ float operator()(float a, float b) const { return a * b; }
};

struct Sum {
  static constexpr float kIdentity = -0.F;  // The compiler must keep an addition of +0.
  __device__ float operator()(float a, float b) const { return a + b; }
};

// For each token, what comes before it and what comes after it in its block. No step divides or subtracts, so
// a decay of 0 is no special case, and nothing cancels.
template <class Combine>
struct Scan {
  float before[kPerThread], after[kPerThread];
  float total[kPerThread];

  // With blocks of one token.
  __device__ __forceinline__ explicit Scan(const float (&values)[kPerThread]) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      before[i] = after[i] = Combine::kIdentity;
      total[i] = values[i];
    }
  }

  // With blocks of `Size` tokens.
  template <int Size = kTokens>
  static __device__ __forceinline__ Scan over(const float (&values)[kPerThread]) {
    Scan scan(values);
    for_each_level<Size>([&]<int Half>() BACKREEL_INLINE_LAMBDA { scan.template merge<Half>(); });
    return scan;
  }

  // From blocks of `Size` tokens to blocks of twice as many.
  template <int Size>
  __device__ __forceinline__ void merge() {
    float sibling[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if constexpr (Size == 2 || Size == 4) {
        sibling[i] = i % 2 == 0 ? __shfl_xor_sync(kFullMask, total[i], Size / 2) : sibling[i - 1];
      } else {
        sibling[i] = total[i ^ (Size == 1 ? 1 : Size / 2)];
      }
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (is_later<Size>(i)) {
        before[i] = Combine{}(before[i], sibling[i]);
      } else {
        after[i] = Combine{}(after[i], sibling[i]);
      }
      total[i] = Combine{}(total[i], sibling[i]);
    }
  }
};

using Decays = Scan<Product>;

}  // namespace backreel::detail::gpu::rwkv_sm90
