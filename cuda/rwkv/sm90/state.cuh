#pragma once

#include <cstring>

#include "cuda/rwkv/sm90/chunk.cuh"

// The state, or its gradient, and how it passes from a chunk's block to the next chunk's.
namespace backreel::detail::gpu::rwkv_sm90 {

// Transposed, so that it can be the left operand: a row is one of V, and a column is one of K.
//
// Users see it as [K, V]. Between chunks a state of the full width lies in the order of its registers, which
// takes a quarter of the loads and stores.
struct State {
  ptx::Accumulator<kWidth> values;

  // Null stands for zeros. Another SM may have written it, so the loads bypass L1.
  __device__ __forceinline__ void load(const Rwkv7Params& params, const float* from, bool is_between_chunks) {
    if (is_between_chunks && is_full_width(params)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 4) {
        const float4 vector = __ldcg(reinterpret_cast<const float4*>(from) + vector_of(i));
        std::memcpy(values + i, &vector, sizeof(vector));
      }
    } else {
#pragma unroll
      for (float& value : values) value = 0;
      if (from == nullptr) return;
      for_each_element(params, from, [&](int i, const float* element) { values[i] = __ldcg(element); });
    }
  }

  __device__ __forceinline__ void store(const Rwkv7Params& params, float* to, bool is_between_chunks) const {
    if (is_between_chunks && is_full_width(params)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 4) {
        __stcg(reinterpret_cast<float4*>(to) + vector_of(i),
               float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
      }
    } else {
      __syncthreads();  // Other warps may still be reading these bytes, in the other order.
      for_each_element(params, to, [&](int i, float* element) { *element = values[i]; });
    }
  }

 private:
  static __device__ bool is_full_width(const Rwkv7Params& params) {
    return params.width == kWidth && params.value_width == kWidth;
  }

  static __device__ unsigned vector_of(int i) { return threadIdx.x + (i / 4 * kWarpgroupThreads); }

  template <class Float, class Body>
  static __device__ __forceinline__ void for_each_element(const Rwkv7Params& params, Float* state,
                                                          const Body& body) {
    const int width = unhoisted(static_cast<int>(params.width));
    const int value_width = unhoisted(static_cast<int>(params.value_width));
    Float* column = state + ((first_column() * value_width) + first_row());
#pragma unroll
    for (int first = 0; first < kWidth / 2 && 2 * first < width; first += 4, column += 8 * value_width) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first_row() + row_step(i) < value_width)
          body(first + i, column + (column_step(i) * value_width) + row_step(i));
      }
    }
  }
};

// A work item's part of the states of all sequences, which may be null.
template <class Void>
__device__ auto* state_of(const Rwkv7Params& params, Void* states, const Work& work) {
  using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
  const auto size = static_cast<unsigned>(params.width * params.value_width);
  return states != nullptr ? static_cast<Float*>(states) + (size_t{work.state} * size) : nullptr;
}

// Where forward keeps the state before a token that starts a later chunk. With no backward to come, it is
// updated in place.
__device__ inline float* state_before(const Rwkv7Params& params, const Work& work, unsigned token) {
  return params.chunk_states != nullptr
             ? static_cast<float*>(params.chunk_states) + params.chunk_state_offset(token, work.head)
             : state_of(params, params.final_states, work);
}

// A warp's rows of the state meet no other's, so each warp has its own counter, and waits for no barrier.
class Handoff {
 public:
  __device__ Handoff(const ChunkQueue& queue, const Work& work) : queue_(queue), work_(work) {}

  // One warp looks for all four.
  __device__ bool has_arrived() const {
    const unsigned step = work_.chunk.step;
    return step == 0 ||
           __all_sync(kFullMask, ptx::wait_acquire(progress(lane_index() % kWarpgroupWarps), 0) == step);
  }

  __device__ void wait() const {
    constexpr unsigned kNanosecondsPerHandoff = 1000;  // At the least.
    const unsigned step = work_.chunk.step;
    const unsigned* counter = progress(warp_index());
    // Polls from far down the chain would only slow the handoff that is under way.
    while (ptx::wait_acquire(counter, 0) + 1 < step) __nanosleep(kNanosecondsPerHandoff / 2);
    ptx::wait_acquire(counter, step);
    __syncwarp();
  }

  // After this warp's stores.
  __device__ void signal() const {
    __syncwarp();
    if (!work_.chunk.is_last && lane_index() == 0)
      ptx::store_release(progress(warp_index()), work_.chunk.step + 1);
    __syncwarp();
  }

 private:
  __device__ unsigned* progress(int warp) const {
    return queue_.progress + (size_t{work_.state} * kWarpgroupWarps) + warp;
  }

  const ChunkQueue& queue_;
  const Work& work_;
};

// What a block knows of its work. The two warps that the inverse leaves idle do the waiting for global
// memory.
struct Agenda {
  Work items[2];  // This one and the next, by turns.
  bool has_state_arrived;

  static __device__ bool is_claimer() { return threadIdx.x == kWarpgroupThreads - 1; }

  __device__ void start(const ChunkQueue& queue) {
    if (is_claimer()) items[0] = queue.work_for(queue.claim());
    __syncthreads();
  }

  // Before a barrier, with the ticket that the claimer has drawn.
  __device__ void look_ahead(const ChunkQueue& queue, int turn, unsigned ticket) {
    if (is_claimer()) items[1 - turn] = queue.work_for(ticket);
    if (uniform_warp_index() == kWarpgroupWarps - 2) {
      const bool has_arrived = Handoff(queue, items[turn]).has_arrived();
      if (lane_index() == 0) has_state_arrived = has_arrived;
    }
  }
};

}  // namespace backreel::detail::gpu::rwkv_sm90
