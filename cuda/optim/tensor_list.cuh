#pragma once

#include "cuda/primitives/pack.cuh"
#include "ops/optim/tensor_list.h"

namespace backreel::detail::gpu {

// Elements per thread per step: a whole pack of f32.
constexpr int kListVector = kPackBytes / sizeof(float);

// Strides `Threads` threads over a chunk of a TensorList, and calls body<Count>(first element) for each
// vector. The tail, or all of it without `is_aligned`, goes one element at a time.
template <int Threads, int Unroll, class Body>
__device__ void for_each_vector(Range chunk, bool is_aligned, const Body& body) {
  const int rank = threadIdx.x % Threads;
  const int64_t vectors_end = is_aligned ? chunk.end / kListVector * kListVector : chunk.begin;
#pragma unroll Unroll
  for (int64_t i = chunk.begin + (rank * kListVector); i < vectors_end; i += Threads * kListVector) {
    body.template operator()<kListVector>(i);
  }
#pragma unroll 1
  for (int64_t i = vectors_end + rank; i < chunk.end; i += Threads) body.template operator()<1>(i);
}

}  // namespace backreel::detail::gpu
