#pragma once

#include "cuda/topk/row_set.cuh"
#include "cuda/topk/sample.h"
#include "cuda/topk/tile.cuh"

// How a block guesses the first bar of each of its rows.
namespace backreel::detail::gpu::selection {

// Into the room for the candidates: the first scores of all groups, then the second ones, and so on.
template <class T, int Threads, int Width>
__device__ void draw_sample(const Sample& sample, const BundleScores<T>& scores,
                            const Bundle<Threads, Width>& bundle) {
  constexpr int kInFlight = 4;
  constexpr int kStep = Threads / Width;
  const int row = bundle.own_row();
  if (row >= scores.rows) return;
  Candidate* drawn = bundle.candidates(row, 0).data();
  const int count = sample.size() / Sample::kGroup;
#pragma unroll 1
  for (int first = threadIdx.x / Width; first < count; first += kInFlight * kStep) {
    T loaded[kInFlight][Sample::kGroup] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kStep) >= count) break;
      const T* source =
          scores.first + (sample.position((first + (i * kStep)) * Sample::kGroup) * scores.stride) + row;
#pragma unroll
      for (int j = 0; j < Sample::kGroup; ++j, source += scores.stride) loaded[i][j] = *source;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kStep) >= count) break;
#pragma unroll
      for (int j = 0; j < Sample::kGroup; ++j) {
        drawn[first + (i * kStep) + (j * count)].score = widen(loaded[i][j]);
      }
    }
  }
}

// Or a little less, and 0 for the last rank or a later one.
template <int Threads>
__device__ uint32_t key_of_rank(const Candidates& drawn, int rank) {
  const Cut<uint32_t> cut = find_cut<Threads>(drawn, min(rank, drawn.count));
  return rank < drawn.count ? cut.prefix << cut.ignored_bits : 0;
}

// Groups of the sample whose first and last scores both reach a key.
template <int Threads>
__device__ int count_passing_pairs(const Candidates& drawn, uint32_t key) {
  const int groups = drawn.count / Sample::kGroup;
  const auto passes = [&](int i) { return drawn.key(drawn[i]) >= key; };
  int pairs = 0;
#pragma unroll 1
  for (int start = 0; start < groups; start += Threads) {
    const int group = start + static_cast<int>(threadIdx.x);
    pairs += __syncthreads_count(group < groups && passes(group) && passes(drawn.count - groups + group));
  }
  return pairs;
}

// For this thread's row, from the sample that was drawn. A sample of neighbours that rise and fall together
// knows less than its size suggests. Allowing for that costs more than the second reads that it saves, unless
// the row `is_split`: then one block reads it again, while the GPU waits.
template <int Threads, int Width>
__device__ uint32_t guess_least_key(const Sample& sample, const Bundle<Threads, Width>& bundle,
                                    bool is_split) {
  uint32_t own_key = 0;
#pragma unroll 1
  for (int row = 0; row < bundle.rows(); ++row) {
    const Candidates drawn = bundle.candidates(row, sample.size());
    const int rank = sample.safe_rank(bundle.k());
    uint32_t key = key_of_rank<Threads>(drawn, rank);
    const float clump = is_split ? sample.clump(rank, count_passing_pairs<Threads>(drawn, key)) : 1;
    if (clump > 1) key = key_of_rank<Threads>(drawn, sample.safe_rank(bundle.k(), clump));
    if (row == bundle.own_row()) own_key = key;
  }
  return own_key;
}

}  // namespace backreel::detail::gpu::selection
