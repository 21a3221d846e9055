#pragma once

#include "ops/rwkv/rwkv7_params.h"

// One head of one sequence, as the kernels that take a token at a time see it.
namespace backreel::detail::gpu {

struct HeadSequence {
  const Rwkv7Params& params;
  int64_t sequence, head;
  Range tokens;  // In bounds and in order, even if the boundaries are bad.

  __device__ HeadSequence(const Rwkv7Params& params, int64_t sequence, int64_t head)
      : params(params), sequence(sequence), head(head), tokens(params.sequences.range(sequence)) {
    if (tokens.end < tokens.begin) tokens = {0, 0};
  }

  // One thread of each sequence calls this.
  __device__ void check_boundaries() const {
    if (params.sequences.boundaries.data == nullptr) return;
    if (sequence == 0) params.sequences.check(0);
    params.sequences.check(sequence + 1);
  }

  // Where a token's vector starts: in r, w, k, a and b, and in v and y.
  __device__ int64_t key_offset(int64_t token) const {
    return ((token * params.heads) + head) * params.width;
  }
  __device__ int64_t value_offset(int64_t token) const {
    return ((token * params.heads) + head) * params.value_width;
  }

  __device__ int64_t chunks() const { return divide_up(tokens.size(), kRwkvChunk); }
  __device__ Range chunk(int64_t index) const {
    const int64_t begin = tokens.begin + (index * kRwkvChunk);
    return {begin, std::min(begin + kRwkvChunk, tokens.end)};
  }

  // Its part of a tensor that has a state for each sequence, or null if that is.
  template <class Real, class Void>
  __device__ Real* state_in(Void* states) const {
    return states != nullptr ? static_cast<Real*>(states) + params.state_offset(sequence, head) : nullptr;
  }

  // Where forward saves the state before a token, or null if it does not.
  template <class Real>
  __device__ Real* chunk_state(int64_t token) const {
    const bool follows_chunk = token > tokens.begin && (token - tokens.begin) % kRwkvChunk == 0;
    if (!follows_chunk || params.chunk_states == nullptr) return nullptr;
    return static_cast<Real*>(params.chunk_states) + params.chunk_state_offset(token, head);
  }

  // For backward. Null stands for zeros.
  template <class Real>
  __device__ const Real* state_before(Range chunk) const {
    return chunk.begin == tokens.begin ? state_in<const Real>(params.initial_states)
                                       : chunk_state<Real>(chunk.begin);
  }
};

}  // namespace backreel::detail::gpu
