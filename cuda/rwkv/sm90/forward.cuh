#pragma once

#include "cuda/rwkv/sm90/scores.cuh"
#include "cuda/rwkv/sm90/state.cuh"

// With the queries Q, keys K and scores A of ChunkTiles, and the state S before a chunk:
//
//   [z; y] = Q S + A [0; v],   u = (I - L)^-1 z,   y += A [u; 0],   next S = decay S + K^T [u; v]
//
// The kernel computes the transposes, so that each result is the next product's left operand, in registers.
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr int kForwardBlocksPerSm = 3;

struct ForwardShared {
  ChunkTiles tiles;
  InputRows inputs;
  TotalDecays totals;
  Agenda agenda;

  __device__ Rows& y() { return reinterpret_cast<Rows&>(tiles.queries); }
};

// It starts the loads for the next chunk too.
template <class T>
__device__ __forceinline__ void forward_chunk(const Rwkv7Params& params, const ChunkQueue& queue,
                                              ForwardShared& shared, int turn) {
  const Work& work = shared.agenda.items[turn];
  const Work& next = shared.agenda.items[1 - turn];
  ChunkTiles& tiles = shared.tiles;
  const Chunk& chunk = work.chunk;
  const unsigned next_ticket = Agenda::is_claimer() ? queue.claim() : 0;
  finish_loads();

  Packed<T, kTokens> packed_v;
  Factors factors;
  factors.read<T>(params, work, shared.inputs);
  score<T>(tiles, shared.totals, factors, shared.inputs,
           [&]() BACKREEL_INLINE_LAMBDA { packed_v = shared.inputs.v.read<T>(); });
  shared.agenda.look_ahead(queue, turn, next_ticket);
  publish_tiles();

  State state{};
  const auto load_state = [&]() BACKREEL_INLINE_LAMBDA {
    const bool is_first = chunk.step == 0;
    state.load(params,
               is_first ? state_of(params, params.initial_states, work)
                        : state_before(params, work, chunk.first_token),
               !is_first);
  };
  const bool has_arrived = shared.agenda.has_state_arrived;
  if (has_arrived) load_state();
  if (next.exists()) shared.inputs.start_load(params, next);

  // The update has its own accumulator, since tensor cores would truncate the state at every chunk.
  ptx::Accumulator<kWidth> update;
  ptx::Accumulator<kTokens> z, y;
  const auto v = split(packed_v);
  multiply<kTokens, kTokens>(z, v, tiles.scores.operand<Major::k>(0, kTokens), false);
  multiply<kTokens, kTokens>(y, v, tiles.scores.operand<Major::k>(kTokens, kTokens), false);
  multiply<kWidth, kTokens>(update, v, tiles.keys.operand<Major::mn>(kTokens), false);
  const Handoff handoff(queue, work);
  if (!has_arrived) {
    const float* from = state_before(params, work, chunk.first_token);
    handoff.wait();
    state.load(params, from, true);
  }
  float* to = chunk.is_last ? state_of(params, params.final_states, work)
                            : state_before(params, work, chunk.first_token + kTokens);
  const auto s = split<kWidth>(state.values);
  multiply<kTokens, kWidth>(z, s, tiles.queries.operand<Major::k>(), true);
  multiply<kTokens, kWidth>(y, s, tiles.queries.operand<Major::k>(kTokens), true);
  ptx::wgmma_wait_for<kTokens, kGroupsPerProduct>(z);

  const auto u = solve<Major::k>(tiles, z);
  multiply<kWidth, kTokens>(update, u, tiles.keys.operand<Major::mn>(), true);
  multiply<kTokens, kTokens>(y, u, tiles.scores.operand<Major::k>(kTokens), true);
  ptx::wgmma_wait_for<kWidth, kGroupsPerProduct>(update);

  if (chunk.tokens > 0) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const int channel = first_column() + column_step(i);
      state.values[i] = fmaf(shared.totals.of_state[channel], state.values[i],
                             shared.totals.of_update[channel] * update[i]);
    }
  }
  state.store(params, to, !chunk.is_last);
  handoff.signal();

  ptx::wgmma_wait_for<kTokens>(y);
  __syncthreads();
  shared.y().write<T>([&](int i) { return y[i]; });
  __syncthreads();
  Place(params, work, params.value_width).store(params.y, shared.y());
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kForwardBlocksPerSm)
    rwkv7_forward(const __grid_constant__ Rwkv7Params params, const __grid_constant__ ChunkQueue queue) {
  auto& shared = shared_memory<ForwardShared>();
  pdl_sync();
  shared.agenda.start(queue);
  if (shared.agenda.items[0].exists()) shared.inputs.start_load(params, shared.agenda.items[0]);
  for (int turn = 0; shared.agenda.items[turn].exists(); turn = 1 - turn)
    forward_chunk<T>(params, queue, shared, turn);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
