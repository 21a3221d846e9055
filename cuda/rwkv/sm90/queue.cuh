#pragma once

#include "cuda/primitives/launch.cuh"
#include "cuda/rwkv/sm90/schedule.h"

// The queue from which persistent blocks take their work.
namespace backreel::detail::gpu::rwkv_sm90 {

// One head of one chunk.
struct Work {
  Chunk chunk;
  unsigned head;
  unsigned state;      // Its index in [sequences, heads].
  uint64_t first_row;  // In [tokens, heads].

  __device__ bool exists() const { return chunk.sequence >= 0; }
};

struct ChunkQueue {
  const Chunk* chunks;
  unsigned* next_ticket;
  unsigned* progress;  // For each sequence, head and warp: how many chunks have sent their state.
  unsigned tickets, heads;

  // One thread makes these two calls, with other work between them to hide the atomic's latency.
  __device__ unsigned claim() const { return atomicAdd(next_ticket, 1); }
  __device__ Work work_for(unsigned ticket) const {
    const Chunk chunk = ticket < tickets ? chunks[ticket / heads] : Chunk{-1, 0, 0, 0, true};
    const unsigned head = ticket % heads;
    return {chunk, head, (chunk.sequence * heads) + head, (uint64_t{heads} * chunk.first_token) + head};
  }
};

// Launches the kernels that fill a queue, and owns its memory. They check the boundaries, and leave the queue
// empty if those are bad.
class QueueMemory {
 public:
  QueueMemory(Gpu device, const Rwkv7Params& params, bool reversed, int blocks_per_sm);

  const ChunkQueue& queue() const { return queue_; }
  int64_t blocks() const { return std::min<int64_t>(queue_.tickets, resident_blocks_); }

 private:
  int64_t resident_blocks_;
  ChunkSchedule schedule_;
  Scratch<Chunk> chunks_;
  Scratch<unsigned> counters_;
  ChunkQueue queue_;
};

}  // namespace backreel::detail::gpu::rwkv_sm90
