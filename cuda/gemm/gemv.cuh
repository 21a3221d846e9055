#pragma once

#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/warp.cuh"

// What a warp does in a matrix-vector product. Rows and vectors start and end on multiples of 16 bytes.
namespace backreel::detail::gpu {

// What L2 can be expected to keep until it is read.
constexpr int kMaxPrefetchBytes = 16 << 20;

// A prefetch changes no value, so it may come before pdl_wait.
template <class T>
__device__ void prefetch_row(const T* row, int length) {
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0) ptx::bulk_prefetch(row, length * sizeof(T));
#else
  constexpr int kLine = kCacheLineBytes / sizeof(T);
  for (int k = lane_index() * kLine; k < length; k += kWarpThreads * kLine) ptx::prefetch_l2(row + k);
#endif
}

// Every lane gets them all. The loads of several steps come before any arithmetic: in a loop that is merely
// unrolled, each step waits for memory in turn.
template <class T, int Rows>
__device__ Pack<Wide<T>, Rows> dot_products(const T* const (&rows)[Rows], const T* vector, int length) {
  constexpr int kCount = Pack<T>::kCount;
  constexpr int kStride = kWarpThreads * kCount;
  constexpr int kSteps = 4 / Rows;  // More would not fit in 64 registers.
  Pack<Wide<T>, Rows> sums{};
  // The pointers themselves advance, or the compiler works each address out again at every step.
  const T* next[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) next[i] = rows[i] + (lane_index() * kCount);
  vector += lane_index() * kCount;
#pragma unroll 1
  for (int left = length - (lane_index() * kCount); left > 0; left -= kSteps * kStride) {
    uint4 of_rows[kSteps][Rows] = {};
    uint4 of_vector[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int k = step * kStride;
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        if (k < left) of_rows[step][i] = bits_as<uint4>(load_cs<T, kCount>(next[i] + k));
      }
      if (k < left) of_vector[step] = *reinterpret_cast<const uint4*>(vector + k);
    }
#pragma unroll
    for (int i = 0; i < Rows; ++i) next[i] += kSteps * kStride;
    vector += kSteps * kStride;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto factors = widened(bits_as<Pack<T>>(of_vector[step]));
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        const auto terms = widened(bits_as<Pack<T>>(of_rows[step][i]));
        Wide<T> sum = 0;  // Of its own, so that the long chain has an eighth of the terms.
#pragma unroll
        for (int j = 0; j < kCount; ++j) sum = fma(terms[j], factors[j], sum);
        sums[i] += sum;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    sums[i] = warp_reduce<kWarpThreads>(sums[i], [](auto a, auto b) { return a + b; });
  }
  return sums;
}

}  // namespace backreel::detail::gpu
