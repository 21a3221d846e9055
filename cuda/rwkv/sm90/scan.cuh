#pragma once

#include "cuda/rwkv/sm90/chunk.cuh"

// Scans along a chunk's tokens, within aligned blocks of tokens that double in size at each level.
namespace backreel::detail::gpu::rwkv_sm90 {

// Whether an element's token is in the later of the two blocks of this size that merge next.
__device__ inline bool is_later(int i, int size) { return ((first_column() | column_step(i)) & size) != 0; }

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

  static __device__ __forceinline__ Scan over(const float (&values)[kPerThread], int size = kTokens) {
    Scan scan(values);
#pragma unroll
    for (int half = 1; half < kTokens; half *= 2) {
      if (half < size) scan.merge(half);
    }
    return scan;
  }

  // `size` is that of the blocks at present.
  __device__ float before(int i, int size = kTokens) const {
    return size > 1 && i % 2 == 1 ? Combine{}(before_[i / 2], values_[i - 1]) : before_[i / 2];
  }
  __device__ float after(int i, int size = kTokens) const {
    return size > 1 && i % 2 == 0 ? Combine{}(after_[i / 2], values_[i + 1]) : after_[i / 2];
  }

  // From blocks of `size` tokens to blocks of twice as many.
  __device__ __forceinline__ void merge(int size) {
    if (size == 1) return;
    float sibling[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      sibling[i] = size < 8    ? __shfl_xor_sync(kFullMask, total_[i], size / 2)
                   : size == 8 ? total_[i ^ 2]
                               : total_[i ^ 4];
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      before_[i] = Combine{}(before_[i], is_later(2 * i, size) ? sibling[i] : Combine::kIdentity);
      after_[i] = Combine{}(after_[i], is_later(2 * i, size) ? Combine::kIdentity : sibling[i]);
      total_[i] = Combine{}(total_[i], sibling[i]);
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
