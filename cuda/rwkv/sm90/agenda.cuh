#pragma once

#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/warpgroup.cuh"
#include "cuda/rwkv/sm90/queue.cuh"

// What a block works on, and how it learns that the chunk before has sent the state.
namespace backreel::detail::gpu::rwkv_sm90 {

// One head of one chunk.
struct Work {
  Chunk chunk;
  unsigned slot, head;
  // A warp's rows of the state meet no other's, so each warp has its own counter.
  unsigned* progress;
  const float* from;  // The state, or its gradient. Null for zeros.
  float* to;
  const float* saved;  // In backward, forward's `from`.

  __device__ bool exists() const { return chunk.sequence >= 0; }

  __device__ std::array<int, 5> coordinates() const {
    return ragged_heads_coordinates(chunk.first_token, chunk.first_token + chunk.tokens,
                                    static_cast<int>(head));
  }

  // Its part of the states of all sequences, which may be null.
  template <class Void>
  __device__ auto* part_of(const Rwkv7Params& params, Void* states) const {
    using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
    return states != nullptr ? static_cast<Float*>(states) + params.state_offset(chunk.sequence, head)
                             : nullptr;
  }

  // Where forward keeps the state before a token that starts a later chunk. With no backward to come, it is
  // updated in place.
  __device__ float* state_before(const Rwkv7Params& params, unsigned token) const {
    return params.chunk_states != nullptr
               ? static_cast<float*>(params.chunk_states) + params.chunk_state_offset(token, head)
               : part_of(params, params.final_states);
  }

  // Until this warp's part of `from` is there.
  __device__ void wait() const {
    constexpr unsigned kNanosecondsOfSleep = 500;  // Well under a handoff.
    unsigned sent;
    while ((sent = ptx::wait_acquire(progress + warp_index(), 0)) < chunk.step) {
      // Polls from far down the chain would only slow the handoff that is under way.
      if (sent + 1 < chunk.step) __nanosleep(kNanosecondsOfSleep);
    }
    __syncwarp();
  }

  // After this warp has stored its part of `to`.
  __device__ void signal() const {
    __syncwarp();
    if (chunk.ends_run && !chunk.is_last && lane_index() == 0) {
      ptx::store_release(progress + warp_index(), chunk.step + 1);
    }
    __syncwarp();
  }
};

// The inverse leaves two warps idle, so those wait for global memory. The last also issues all TMA copies.
__device__ inline bool is_producer_warp() { return uniform_warp_index() == kWarpgroupWarps - 1; }
__device__ inline bool is_producer() { return is_producer_warp() && ptx::elect_one(); }

// In shared memory. A block holds its tickets in rising order, so the earliest unfinished one is always being
// worked on, however few blocks are resident.
class Agenda {
 public:
  __device__ const Work& work(int turn) const { return items_[turn % 2]; }
  __device__ bool has_state_arrived() const { return has_state_arrived_; }
  __device__ ptx::Mbarrier& inputs_barrier() { return inputs_barrier_; }

  template <class Arguments>
  __device__ void start(const Arguments& arguments) {
    if (is_producer()) {
      inputs_barrier_.init(1);
      ticket_ = atomicAdd(arguments.queue.next_ticket, 1);
      items_[1].chunk = Chunk::none();
      advance(arguments, items_[1], items_[0]);
    }
    ptx::fence_proxy_async();
    __syncthreads();
  }

  // The block must synchronize before it reads the next work, or has_state_arrived.
  template <class Arguments>
  __device__ __forceinline__ void look_ahead(const Arguments& arguments, int turn) {
    if (is_producer()) advance(arguments, work(turn), items_[(turn + 1) % 2]);
    if (uniform_warp_index() == kWarpgroupWarps - 2) {
      const Work& now = work(turn);
      const bool has_arrived =
          now.chunk.step == 0 || now.slot % arguments.queue.run != 0 ||
          __all_sync(kFullMask,
                     ptx::wait_acquire(now.progress + (lane_index() % kWarpgroupWarps), 0) == now.chunk.step);
      if (lane_index() == 0) has_state_arrived_ = has_arrived;
    }
  }

 private:
  // After a run, it looks one ticket up while it draws the next.
  template <class Arguments>
  __device__ __forceinline__ void advance(const Arguments& arguments, const Work& now, Work& next) {
    const ChunkQueue& queue = arguments.queue;
    const bool ends_run = now.chunk.ends_run;
    Work work{.chunk = Chunk::none(),
              .slot = ends_run ? ticket_ / queue.heads * queue.run : now.slot + 1,
              .head = ends_run ? ticket_ % queue.heads : now.head};
    if (!ends_run || ticket_ < queue.tickets) work.chunk = queue.chunks[work.slot];
    const unsigned ticket = ends_run ? atomicAdd(queue.next_ticket, 1) : ticket_;
    if (work.exists()) {
      work.progress =
          queue.progress + (size_t{(work.chunk.sequence * queue.heads) + work.head} * kWarpgroupWarps);
      arguments.locate_states(work);
    }
    next = work;
    ticket_ = ticket;
  }

  Work items_[2];
  ptx::Mbarrier inputs_barrier_;
  unsigned ticket_;
  bool has_state_arrived_;
};

}  // namespace backreel::detail::gpu::rwkv_sm90
