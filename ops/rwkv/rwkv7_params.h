#pragma once

#include <backreel/dtype.h>

#include "ops/common/sequences.h"
#include "ops/common/zero_unused.h"

namespace backreel::detail {

// Each sequence is cut into chunks of this many tokens, from its own start.
constexpr int kRwkvChunk = 32;

// The inputs, or their gradients: dense, and aligned to 16 bytes. v is [tokens, heads, value_width], and the
// others are [tokens, heads, width].
struct Rwkv7Tensors {
  void *r, *w, *k, *v, *a, *b;
};

// Only the tokens may number 0. A state is [heads, width, value_width], of the wide type.
struct Rwkv7Params {
  DType dtype;
  DType w_dtype;  // The same, or f32 beside 16 bits.
  Rwkv7Tensors in;
  const void* initial_states;  // One for each sequence, or null for zeros.
  // The state before each chunk but a sequence's first, from which backward recomputes the rest. Null if it
  // is not wanted, or there is no such chunk.
  void* chunk_states;
  void* y;             // Null in backward.
  void* final_states;  // The same.
  Sequences sequences;
  int64_t heads, width, value_width;
  double scale;

  // Where one head's part of a state starts, in elements.
  BACKREEL_HOST_DEVICE int64_t state_offset(int64_t state, int64_t head) const {
    return ((state * heads) + head) * width * value_width;
  }
  // The same in chunk_states. Chunks that follow another start at least a chunk apart, so no two share one.
  BACKREEL_HOST_DEVICE int64_t chunk_state_offset(int64_t first_token, int64_t head) const {
    return state_offset((first_token / kRwkvChunk) - 1, head);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// A head's part of each entry of chunk_states in whose tokens no chunk follows another.
struct UnusedChunkStates {
  Sequences sequences;
  int64_t heads;

  BACKREEL_HOST_DEVICE int64_t unused(int64_t part) const {
    const int64_t first = ((part / heads) + 1) * kRwkvChunk;
    const Range tokens = sequences.range(sequences.sequence_of(first));
    const bool is_used =
        tokens.begin < first && tokens.begin + round_up(first - tokens.begin, kRwkvChunk) < tokens.end;
    return is_used ? -1 : part;
  }
};
using ZeroUnusedChunkStates = ZeroUnused<UnusedChunkStates, uint32_t>;

// Writes every element of the six gradients, and of d_initial_states.
struct Rwkv7BackwardParams {
  Rwkv7Params forward;
  const void* dy;
  const void* d_final_states;  // Null for zeros.
  Rwkv7Tensors grads;
  void* d_initial_states;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
