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

  static BACKREEL_HOST_DEVICE Chunk none() { return {-1, 0, 0, 0, true}; }
};

struct ChunkSchedule {
  static constexpr int kKeyBits = 16;

  Sequences sequences;
  bool reversed;
  // Sequences of even length go in groups of this many, so that a state is still in L2 when it is next read.
  int64_t group;

  static BACKREEL_HOST_DEVICE int64_t chunks_in(int64_t tokens) {
    return std::max<int64_t>(divide_up(tokens, kRwkvChunk), 1);
  }

  BACKREEL_HOST_DEVICE bool is_packed() const { return sequences.boundaries.data != nullptr; }

  // For packed sequences, whose lengths the host may not know, this is a bound.
  BACKREEL_HOST_DEVICE int64_t slots() const {
    return is_packed() ? (sequences.tokens / kRwkvChunk) + sequences.count
                       : sequences.count * chunks_in(sequences.even_length);
  }

  // Even sequences' slots are in the order of the schedule. Packed ones' must be sorted by key, stably.
  BACKREEL_HOST_DEVICE Chunk in_slot(int64_t slot) const {
    if (is_packed()) {
      const auto first_slot = [&](int64_t i) { return (sequences.start(i) / kRwkvChunk) + i; };
      const int64_t sequence =
          partition_point(0, sequences.count - 1, [&](int64_t i) { return first_slot(i + 1) <= slot; });
      return chunk(sequence, slot - first_slot(sequence));
    }
    const int64_t steps = chunks_in(sequences.even_length);
    // The last group also takes the remainder, which would be too few to fill the GPU.
    const int64_t last_group = std::max<int64_t>((sequences.count / group) - 1, 0) * group;
    const int64_t first = std::min(slot / (group * steps) * group, last_group);
    const int64_t members = first == last_group ? sequences.count - first : group;
    const int64_t within = slot - (first * steps);
    return chunk(first + (within % members), within / members);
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
    return {static_cast<int>(sequence), static_cast<int>(first), static_cast<unsigned>(step),
            static_cast<int16_t>(std::min(tokens.end - first, int64_t{kRwkvChunk})), step == steps - 1};
  }
};

}  // namespace backreel::detail::gpu::rwkv_sm90
