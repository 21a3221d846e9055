#pragma once

#include "cuda/rwkv/sm90/chunk.cuh"

// The state, or its gradient, and how it passes from a chunk's block to the next chunk's.
namespace backreel::detail::gpu::rwkv_sm90 {

// Transposed, so that it can be the left operand: a row is one of V, and a column is one of K.
struct State {
  ptx::Accumulator<kWidth> values;

  // Null stands for zeros. Another SM may have written it, so the loads bypass L1.
  __device__ __forceinline__ void load(const Rwkv7Params& params, const float* from) {
#pragma unroll
    for (float& value : values) value = 0;
    if (from == nullptr) return;
    for_each_element(params, from, [&](int i, const float* element) { values[i] = __ldcg(element); });
  }
  __device__ __forceinline__ void store(const Rwkv7Params& params, float* to) const {
    for_each_element(params, to, [&](int i, float* element) { *element = values[i]; });
  }

  template <class Float, class Body>
  static __device__ __forceinline__ void for_each_element(const Rwkv7Params& params, Float* state,
                                                          const Body& body) {
    const auto for_widths = [&](int width, int value_width) BACKREEL_INLINE_LAMBDA {
      Float* first = state + ((first_column() * value_width) + first_row());
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        // Widths are multiples of 8, so a warp's lanes agree.
        if (8 * (i / 4) < width && (value_width == kWidth || first_row() + row_step(i) < value_width)) {
          body(i, first + (column_step(i) * value_width) + row_step(i));
        }
      }
    };
    // Constants make each offset an immediate.
    if (params.width == kWidth && params.value_width == kWidth) {
      for_widths(kWidth, kWidth);
    } else {
      for_widths(unhoisted(static_cast<int>(params.width)), unhoisted(static_cast<int>(params.value_width)));
    }
  }
};

// A warp's rows of the state meet no other's, so each warp has its own counter, and waits for no barrier.
class Handoff {
 public:
  __device__ Handoff(const Rwkv7Params& params, const ChunkQueue& queue, const Work& work, const float* from)
      : params_(params),
        chunk_(work.chunk),
        progress_(queue.progress + (size_t{work.state} * kWarpgroupWarps) + warp_index()),
        from_(from) {}

  // Starts the loads, if the chunk before has sent the state already.
  __device__ __forceinline__ void try_receive(State& state) {
    has_received_ = chunk_.step == 0 || ptx::wait_acquire(progress_, 0) == chunk_.step;
    state.load(params_, has_received_ ? from_ : nullptr);
  }

  __device__ __forceinline__ void receive(State& state) const {
    if (!has_received_) {
      ptx::wait_acquire(progress_, chunk_.step);
      state.load(params_, from_);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void send(const State& state, float* to) const {
    state.store(params_, to);
    __syncwarp();
    if (!chunk_.is_last && lane_index() == 0) ptx::store_release(progress_, chunk_.step + 1);
    __syncwarp();
  }

 private:
  const Rwkv7Params& params_;
  const Chunk& chunk_;
  unsigned* progress_;
  const float* from_;
  bool has_received_ = false;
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

}  // namespace backreel::detail::gpu::rwkv_sm90
