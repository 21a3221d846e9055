#pragma once

#include "cuda/rwkv/sm90/gradients.cuh"
#include "cuda/rwkv/sm90/state.cuh"

// In forward.cuh's terms, with X = [u; v], P = [dz; dy], and D the next state's gradient:
//
//   [du; dv] = K D + A^T [0; dy],   dz = (I - L)^-T du,   dv += A^T [dz; 0],   dS = decay D + Q^T P
//   dA = P X^T, masked,   dQ = P S^T + dA K,   dK = X D^T + dA^T Q
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr int kBackwardBlocksPerSm = 2;

struct BackwardInputRows : InputRows {
  Rows dy;

  __device__ __forceinline__ void start_load(const Rwkv7BackwardParams& params, const Work& work);
};

struct GradientRows {
  Rows a, r, b, k, w, v;
};

struct BackwardShared {
  ChunkTiles tiles;
  // Once their products are done, the tiles make room for this chunk's results and the next one's inputs.
  union {
    ValueTiles values;
    GradientRows gradients;
  };
  union {
    StateTiles states;
    BackwardInputRows inputs;
  };
  TotalDecays totals;
  Agenda agenda;
};

// The state that forward had before this chunk.
__device__ inline const float* saved_state(const Rwkv7Params& params, const Work& work) {
  return work.chunk.is_last ? state_of(params, params.initial_states, work)
                            : state_before(params, work, work.chunk.first_token);
}

__device__ __forceinline__ void BackwardInputRows::start_load(const Rwkv7BackwardParams& params,
                                                              const Work& work) {
  const Rwkv7Params& forward = params.forward;
  InputRows::start_load(forward, work);
  Place(forward, work, forward.value_width).start_load(dy, params.dy);
  if (const float* state = saved_state(forward, work); threadIdx.x == 0 && state != nullptr) {
    ptx::bulk_prefetch(state, static_cast<int>(forward.width * forward.value_width * sizeof(float)));
  }
}

// dv is in its rows already.
template <class T>
__device__ __forceinline__ void store_gradients(const Rwkv7BackwardParams& params, const Work& work,
                                                GradientRows& rows, const Gradients& grads) {
  const Place place(params.forward, work, params.forward.width);
  const bool has_f32_w = params.forward.w_dtype == f32;
  rows.a.write<T>([&](int i) { return grads.queries[i]; });
  rows.r.write<T>([&](int i) { return grads.queries[kPerThread + i]; });
  rows.b.write<T>([&](int i) { return grads.keys[i]; });
  rows.k.write<T>([&](int i) { return grads.keys[kPerThread + i]; });
  if (has_f32_w) {
    place.for_each_element(static_cast<float*>(params.grads.w),
                           [&](int i, float* element) { __stcs(element, grads.w[i]); });
  } else {
    rows.w.write<T>([&](int i) { return grads.w[i]; });
  }
  __syncthreads();
  place.store(params.grads.a, rows.a);
  place.store(params.grads.r, rows.r);
  place.store(params.grads.b, rows.b);
  place.store(params.grads.k, rows.k);
  if (!has_f32_w) place.store(params.grads.w, rows.w);
  Place(params.forward, work, params.forward.value_width).store(params.grads.v, rows.v);
}

// It starts the loads for the next chunk too.
template <class T>
__device__ __forceinline__ void backward_chunk(const Rwkv7BackwardParams& params, const ChunkQueue& queue,
                                               BackwardShared& shared, int turn) {
  const Work& work = shared.agenda.items[turn];
  const Work& next = shared.agenda.items[1 - turn];
  const Rwkv7Params& forward = params.forward;
  ChunkTiles& tiles = shared.tiles;
  const unsigned next_ticket = Agenda::is_claimer() ? queue.claim() : 0;
  finish_loads();
  Factors factors;
  factors.read<T>(forward, work, shared.inputs);

  // Forward again, as far as u.
  State state;
  Operands<T> in;
  Packed<T, kTokens> packed_v, packed_dy;
  const bool is_weak = score<T>(tiles, shared.totals, factors, shared.inputs, [&]() BACKREEL_INLINE_LAMBDA {
    state.load(forward, saved_state(forward, work), !work.chunk.is_last);
    in = shared.inputs.read<T>();
    packed_v = shared.inputs.v.read<T>();
    packed_dy = shared.inputs.dy.read<T>();
  });
  shared.agenda.look_ahead(queue, turn, next_ticket);
  publish_tiles();
  const auto v = split(packed_v);
  const auto dy = split(packed_dy);
  shared.values.x.store_transposed(kTokens, v);
  shared.values.p.store_transposed(kTokens, dy);
  const auto s = split<kWidth>(state.values);
  ptx::Accumulator<kTokens> z;
  multiply<kTokens, kTokens>(z, v, tiles.scores.operand<Major::k>(0, kTokens), false);
  multiply<kTokens, kWidth>(z, s, tiles.queries.operand<Major::k>(), true);
  shared.states.s.store_transposed(0, s);
  float* const d_state = state_of(forward, params.d_initial_states, work);
  const Handoff handoff(queue, work);
  State gradient;
  const auto load_gradient = [&]() BACKREEL_INLINE_LAMBDA {
    const bool is_first = work.chunk.step == 0;
    gradient.load(forward, is_first ? state_of(forward, params.d_final_states, work) : d_state, !is_first);
  };
  const bool has_arrived = shared.agenda.has_state_arrived;
  gradient = {};
  if (has_arrived) load_gradient();
  ptx::wgmma_wait_for<kTokens>(z);
  shared.values.x.store_transposed(0, solve<Major::k>(tiles, z));

  ptx::Accumulator<kTokens> du, dv;
  multiply<kTokens, kTokens>(du, dy, tiles.scores.operand<Major::mn>(kTokens), false);
  multiply<kTokens, kTokens>(dv, dy, tiles.scores.operand<Major::mn>(kTokens, kTokens), false);
  if (!has_arrived) {
    handoff.wait();
    gradient.load(forward, d_state, true);
  }
  const auto d = split<kWidth>(
      [&](int i) { return shared.totals.of_update[first_column() + column_step(i)] * gradient.values[i]; });
  multiply<kTokens, kWidth>(du, d, tiles.keys.operand<Major::k>(), true);
  multiply<kTokens, kWidth>(dv, d, tiles.keys.operand<Major::k>(kTokens), true);
  shared.states.d.store_transposed(0, d);
  ptx::wgmma_wait_for<kTokens, kGroupsPerProduct>(du);

  const auto dz = solve<Major::mn>(tiles, du);
  ptx::Accumulator<kWidth> update;
  multiply<kWidth, kTokens>(update, dy, tiles.queries.operand<Major::mn>(kTokens), false);
  multiply<kWidth, kTokens>(update, dz, tiles.queries.operand<Major::mn>(), true);
  multiply<kTokens, kTokens>(dv, dz, tiles.scores.operand<Major::mn>(0, kTokens), true);
  shared.values.p.store_transposed(0, dz);
  ptx::wgmma_wait_for<kWidth, kGroupsPerProduct>(update);

  if (work.chunk.tokens > 0) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      gradient.values[i] =
          fmaf(shared.totals.of_state[first_column() + column_step(i)], gradient.values[i], update[i]);
    }
  }
  gradient.store(forward, d_state, !work.chunk.is_last);
  handoff.signal();
  ptx::wgmma_wait_for<kTokens>(dv);
  const auto rounded_dv = Packed<T, kTokens>::rounded([&](int i) { return dv[i]; });
  publish_tiles();

  Gradients grads;
  differentiate_inputs(grads, tiles, shared.values, shared.states, in, factors, is_weak,
                       [&]() BACKREEL_INLINE_LAMBDA {
                         if (next.exists()) shared.inputs.start_load(params, next);
                         rounded_dv.store_transposed(shared.gradients.v.address());
                       });
  store_gradients<T>(params, work, shared.gradients, grads);
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kBackwardBlocksPerSm)
    rwkv7_backward(const __grid_constant__ Rwkv7BackwardParams params,
                   const __grid_constant__ ChunkQueue queue) {
  auto& shared = shared_memory<BackwardShared>();
  pdl_sync();
  shared.agenda.start(queue);
  if (shared.agenda.items[0].exists()) shared.inputs.start_load(params, shared.agenda.items[0]);
  for (int turn = 0; shared.agenda.items[turn].exists(); turn = 1 - turn)
    backward_chunk<T>(params, queue, shared, turn);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
