#pragma once

#include "cuda/primitives/launch.cuh"
#include "cuda/rwkv/sm90/schedule.h"

// The queue from which persistent blocks take their work.
namespace backreel::detail::gpu::rwkv_sm90 {

// A ticket stands for one head of one run.
struct ChunkQueue {
  const Chunk* chunks;
  unsigned* next_ticket;
  unsigned* progress;  // For each sequence, head and warp: how many chunks have sent their state.
  unsigned tickets, heads, run;
};

// Launches the kernels that fill a queue, and owns its memory. They check the boundaries, and leave the queue
// empty if those are bad.
class QueueMemory {
 public:
  QueueMemory(Gpu device, const Rwkv7Params& params, bool reversed, const Occupancy& occupancy);

  const ChunkQueue& queue() const { return queue_; }
  int64_t blocks() const { return schedule_.blocks; }

 private:
  ChunkSchedule schedule_;
  Scratch<Chunk> chunks_;
  Scratch<unsigned> counters_;
  ChunkQueue queue_;
};

}  // namespace backreel::detail::gpu::rwkv_sm90
