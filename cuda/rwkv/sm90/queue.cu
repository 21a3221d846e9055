#include "cuda/rwkv/sm90/queue.cuh"

#include <optional>

#include "cuda/primitives/multiprocessors.h"
#include "cuda/primitives/sm90/warpgroup.cuh"
#include "cuda/primitives/sort.cuh"

namespace backreel::detail::gpu::rwkv_sm90 {
namespace {

struct KeyOfSlot {
  ChunkSchedule schedule;

  __device__ uint64_t operator()(int64_t slot) const { return schedule.key(slot); }
};

struct FillQueue {
  ChunkSchedule schedule;
  const int64_t* sorted_slots;  // Null if they are in order.
  Chunk* chunks;
  ChunkQueue queue;

  __device__ void operator()(int64_t position) const {
    chunks[position] = schedule.in_slot(sorted_slots != nullptr ? sorted_slots[position] : position);
    const Sequences& sequences = schedule.sequences;
    if (!schedule.is_packed() || position >= sequences.count) return;
    // Both ends, since there may be no more slots than sequences.
    if (!sequences.check(position) || !sequences.check(position + 1)) *queue.next_ticket = queue.tickets;
  }
};

int64_t counters_for(const Rwkv7Params& params) {
  return 1 + (params.sequences.count * params.heads * kWarpgroupWarps);
}

}  // namespace

QueueMemory::QueueMemory(Gpu device, const Rwkv7Params& params, bool reversed, const Occupancy& occupancy)
    : schedule_(ChunkSchedule::of(params, reversed, occupancy, planned_multiprocessors(device))),
      chunks_(device, schedule_.slots()),
      counters_(device, counters_for(params)),
      queue_{.chunks = chunks_.data(),
             .next_ticket = counters_.data(),
             .progress = counters_.data() + 1,
             .tickets = static_cast<unsigned>(schedule_.slots() / schedule_.run * params.heads),
             .heads = static_cast<unsigned>(params.heads),
             .run = static_cast<unsigned>(schedule_.run)} {
  check_cuda(cudaMemsetAsync(counters_.data(), 0, counters_for(params) * sizeof(unsigned), stream_of(device)),
             "clear counters");
  std::optional<StableSort> sort;
  if (schedule_.is_packed()) {
    sort.emplace(device, schedule_.slots(), StableSort::KeyBits{ChunkSchedule::kKeyBits},
                 KeyOfSlot{schedule_});
  }
  launch_for_each(device, schedule_.slots(),
                  FillQueue{schedule_, sort ? sort->sorted().items : nullptr, chunks_.data(), queue_});
}

}  // namespace backreel::detail::gpu::rwkv_sm90
