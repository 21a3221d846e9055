#pragma once

#include <algorithm>

#include "ops/rwkv/rwkv7_params.h"

// The order in which blocks take chunks. Each chunk comes after the one whose state it needs, so a block only
// ever waits for one that is running. Between the two lie as many other chunks as can be found.
namespace backreel::detail::gpu::rwkv_sm90 {

// An empty sequence has one chunk of no tokens, which passes its state on.
struct alignas(16) Chunk {
  int sequence;  // Negative after the last chunk.
  int first_token;
  unsigned step;  // How many of its sequence's chunks come before it, in the direction of the pass.
  int16_t tokens;
  bool is_last;
  bool ends_run;  // Or else the same block goes on to the chunk in the next slot.

  static BACKREEL_HOST_DEVICE Chunk none() { return {-1, 0, 0, 0, true, true}; }
};

struct Occupancy {
  int blocks_per_sm;
  // One head of one sequence keeps only this many blocks busy. More would just wait, and slow the handoffs.
  int blocks_per_state;

  // An SM has 228 KiB of shared memory, of which CUDA reserves 1 KiB for each block.
  constexpr bool fits(size_t shared_bytes) const {
    return blocks_per_sm * (shared_bytes + 1024) <= size_t{228} * 1024;
  }
};

struct ChunkSchedule {
  static constexpr int kKeyBits = 16;

  Sequences sequences;
  bool reversed;
  int64_t blocks;
  int64_t run;  // A block takes up to this many consecutive chunks of a head, which then need no handoff.

  static ChunkSchedule of(const Rwkv7Params& params, bool reversed, const Occupancy& occupancy,
                          int multiprocessors) {
    const Sequences& sequences = params.sequences;
    const int64_t states = sequences.count * params.heads;
    const int64_t steps = chunks_in(sequences.even_length);
    const int64_t blocks = std::min(int64_t{occupancy.blocks_per_sm} * multiprocessors,
                                    states * std::min<int64_t>(occupancy.blocks_per_state, steps));
    // A run cannot overlap the one before it, so there must be states to spare. It is also the grain in which
    // the blocks' work is balanced.
    constexpr int64_t kMinRunsPerBlock = 32;
    const bool has_runs = sequences.boundaries.data == nullptr && 4 * states >= 5 * blocks;
    const int64_t run =
        std::clamp<int64_t>(states * steps / (blocks * kMinRunsPerBlock), 1, has_runs ? steps : 1);
    return {sequences, reversed, blocks, run};
  }

  static BACKREEL_HOST_DEVICE int64_t chunks_in(int64_t tokens) {
    return std::max<int64_t>(divide_up(tokens, kRwkvChunk), 1);
  }

  BACKREEL_HOST_DEVICE bool is_packed() const { return sequences.boundaries.data != nullptr; }

  // For packed sequences, whose lengths the host may not know, this is a bound.
  BACKREEL_HOST_DEVICE int64_t slots() const {
    return is_packed() ? (sequences.tokens / kRwkvChunk) + sequences.count
                       : sequences.count * round_up(chunks_in(sequences.even_length), run);
  }

  // Even sequences' slots are in the order of the schedule. Packed ones' must be sorted by key, stably.
  BACKREEL_HOST_DEVICE Chunk in_slot(int64_t slot) const {
    if (is_packed()) {
      const auto first_slot = [&](int64_t i) { return (sequences.start(i) / kRwkvChunk) + i; };
      const int64_t sequence =
          partition_point(0, sequences.count - 1, [&](int64_t i) { return first_slot(i + 1) <= slot; });
      return chunk(sequence, slot - first_slot(sequence));
    }
    return chunk(slot / run % sequences.count, (slot / run / sequences.count * run) + (slot % run));
  }

  // How far through its sequence a chunk is. So a long sequence starts first and ends last, and the short
  // ones fill the time that it spends waiting.
  BACKREEL_HOST_DEVICE uint64_t key(int64_t slot) const {
    constexpr int64_t kUnused = (1 << kKeyBits) - 1;
    const Chunk found = in_slot(slot);
    if (found.sequence < 0) return kUnused;
    return ((2 * int64_t{found.step}) + 1) * kUnused /
           (2 * chunks_in(sequences.range(found.sequence).size()));
  }

  BACKREEL_HOST_DEVICE Chunk chunk(int64_t sequence, int64_t step) const {
    const Range tokens = sequences.range(sequence);
    const int64_t steps = chunks_in(tokens.size());
    if (step < 0 || step >= steps) return Chunk::none();
    const int64_t first = tokens.begin + ((reversed ? steps - 1 - step : step) * kRwkvChunk);
    return {
        static_cast<int>(sequence),  static_cast<int>(first),
        static_cast<unsigned>(step), static_cast<int16_t>(std::min(tokens.end - first, int64_t{kRwkvChunk})),
        step == steps - 1,           step == steps - 1 || (step + 1) % run == 0};
  }
};

}  // namespace backreel::detail::gpu::rwkv_sm90
