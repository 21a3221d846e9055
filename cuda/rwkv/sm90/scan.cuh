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
class Scan {
 public:
  // With blocks of one token.
  __device__ __forceinline__ explicit Scan(const float (&values)[kPerThread]) : values_(values) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      before_[i] = after_[i] = Combine::kIdentity;
      total_[i] = Combine{}(values[2 * i], values[(2 * i) + 1]);
    }
  }

  // With blocks of `Size` tokens.
  template <int Size = kTokens>
  static __device__ __forceinline__ Scan over(const float (&values)[kPerThread]) {
    Scan scan(values);
    for_each_level<Size>([&]<int Half>() BACKREEL_INLINE_LAMBDA { scan.template merge<Half>(); });
    return scan;
  }

  // `Size` is that of the blocks at present.
  template <int Size = kTokens>
  __device__ float before(int i) const {
    return Size > 1 && i % 2 == 1 ? Combine{}(before_[i / 2], values_[i - 1]) : before_[i / 2];
  }
  template <int Size = kTokens>
  __device__ float after(int i) const {
    return Size > 1 && i % 2 == 0 ? Combine{}(after_[i / 2], values_[i + 1]) : after_[i / 2];
  }

  // From blocks of `Size` tokens to blocks of twice as many.
  template <int Size>
  __device__ __forceinline__ void merge() {
    if constexpr (Size > 1) {
      float sibling[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        sibling[i] = Size < 8 ? __shfl_xor_sync(kFullMask, total_[i], Size / 2) : total_[i ^ (Size / 4)];
      }
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        before_[i] = Combine{}(before_[i], is_later<Size>(2 * i) ? sibling[i] : Combine::kIdentity);
        after_[i] = Combine{}(after_[i], is_later<Size>(2 * i) ? Combine::kIdentity : sibling[i]);
        total_[i] = Combine{}(total_[i], sibling[i]);
      }
    }
  }

 private:
  // A thread has pairs of adjacent tokens, and the scan runs over those.
  static constexpr int kPairs = kPerThread / 2;

  const float (&values_)[kPerThread];
  float before_[kPairs], after_[kPairs], total_[kPairs];
};

using Decays = Scan<Product>;

}  // namespace backreel::detail::gpu::rwkv_sm90
