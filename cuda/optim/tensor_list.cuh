#pragma once

#include "cuda/primitives/pack.cuh"
#include "ops/optim/tensor_list.h"

namespace backreel::detail::gpu {

// With this many elements to a thread, f32 moves in whole packs.
constexpr int kListRun = kPackBytes / sizeof(float);

// Deals a piece of a TensorList to `Threads` threads, and calls body<Count>(first element) for each run.
// Without `is_aligned`, every run is one element.
template <int Threads, int Unroll, class Body>
__device__ void for_each_run(Range piece, bool is_aligned, const Body& body) {
  const int member = threadIdx.x % Threads;
  const int64_t end_of_runs = is_aligned ? piece.end / kListRun * kListRun : piece.begin;
#pragma unroll Unroll
  for (int64_t i = piece.begin + (member * kListRun); i < end_of_runs; i += Threads * kListRun) {
    body.template operator()<kListRun>(i);
  }
#pragma unroll 1
  for (int64_t i = end_of_runs + member; i < piece.end; i += Threads) body.template operator()<1>(i);
}

}  // namespace backreel::detail::gpu
