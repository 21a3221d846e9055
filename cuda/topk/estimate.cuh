#pragma once

#include "cuda/topk/row_set.cuh"
#include "cuda/topk/sample.h"
#include "cuda/topk/tile.cuh"

// How a block estimates each row's initial threshold.
namespace backreel::detail::gpu::topk {

// Into the candidate buffer, striped: score j of every kPerThread adjacent ones goes to the j-th stripe.
template <class T, int Threads, int Width>
__device__ void draw_sample(const Sample& sample, const RowSetScores<T>& scores,
                            const RowSet<Threads, Width>& row_set) {
  constexpr int kInFlight = 4;
  constexpr int kStep = Threads / Width;
  const int row = row_set.own_row();
  if (row >= scores.rows) return;
  Candidate* sampled = row_set.candidates(row, 0).data();
  const int count = sample.size() / Sample::kPerThread;
#pragma unroll 1
  for (int first = threadIdx.x / Width; first < count; first += kInFlight * kStep) {
    T loaded[kInFlight][Sample::kPerThread] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kStep) >= count) break;
      const T* source =
          scores.first + (sample.position((first + (i * kStep)) * Sample::kPerThread) * scores.stride) + row;
#pragma unroll
      for (int j = 0; j < Sample::kPerThread; ++j, source += scores.stride) loaded[i][j] = *source;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kStep) >= count) break;
#pragma unroll
      for (int j = 0; j < Sample::kPerThread; ++j) {
        sampled[first + (i * kStep) + (j * count)].score = widen(loaded[i][j]);
      }
    }
  }
}

// A close lower bound of the key with this rank. 0 for the last rank or beyond.
template <int Threads>
__device__ uint32_t key_of_rank(const Candidates& sampled, int rank) {
  const Cutoff<uint32_t> cutoff = find_cutoff<Threads>(sampled, min(rank, sampled.count));
  return rank < sampled.count ? cutoff.prefix << cutoff.open_bits : 0;
}

// Counts the sets of kPerThread adjacent scores whose first and last both reach `key`.
template <int Threads>
__device__ int count_passing_pairs(const Candidates& sampled, uint32_t key) {
  const int stripe = sampled.count / Sample::kPerThread;
  const auto passes = [&](int i) { return sampled.key(sampled[i]) >= key; };
  int pairs = 0;
#pragma unroll 1
  for (int start = 0; start < stripe; start += Threads) {
    const int own = start + static_cast<int>(threadIdx.x);
    pairs += __syncthreads_count(own < stripe && passes(own) && passes(sampled.count - stripe + own));
  }
  return pairs;
}

// For this thread's row. Correlated neighbours shrink the effective sample size. Correcting for that costs
// more than the fallbacks that it saves, unless the row is split: there one block runs the fallback while the
// rest of the GPU idles.
template <int Threads, int Width>
__device__ uint32_t estimate_min_key(const Sample& sample, const RowSet<Threads, Width>& row_set,
                                     bool is_split) {
  uint32_t own_key = 0;
#pragma unroll 1
  for (int row = 0; row < row_set.rows(); ++row) {
    const Candidates sampled = row_set.candidates(row, sample.size());
    const int rank = sample.safe_rank(row_set.k());
    uint32_t key = key_of_rank<Threads>(sampled, rank);
    const float inflation = is_split ? sample.inflation(rank, count_passing_pairs<Threads>(sampled, key)) : 1;
    if (inflation > 1) key = key_of_rank<Threads>(sampled, sample.safe_rank(row_set.k(), inflation));
    if (row == row_set.own_row()) own_key = key;
  }
  return own_key;
}

}  // namespace backreel::detail::gpu::topk
