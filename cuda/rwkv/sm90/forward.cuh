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
  Work next;

  __device__ Rows& y() { return reinterpret_cast<Rows&>(tiles.queries); }
};

// Returns the next work item, whose loads it has started.
template <class T>
__device__ __forceinline__ Work forward_chunk(const Rwkv7Params& params, const ChunkQueue& queue,
                                              ForwardShared& shared, const Work& work) {
  ChunkTiles& tiles = shared.tiles;
  const Chunk& chunk = work.chunk;
  const unsigned next_ticket = threadIdx.x == 0 ? queue.claim() : 0;
  finish_loads();

  Packed<T, kTokens> packed_v;
  State state;
  Handoff handoff(params, queue, work,
                  chunk.step == 0 ? state_of(params, params.initial_states, work)
                                  : state_before(params, work, chunk.first_token));
  Factors factors;
  factors.read<T>(params, work, shared.inputs);
  score<T>(tiles, shared.totals, factors, shared.inputs, [&]() BACKREEL_INLINE_LAMBDA {
    if (threadIdx.x == 0) shared.next = queue.work_for(next_ticket);
    handoff.try_receive(state);
    packed_v = shared.inputs.v.read<T>();
  });
  const Work next = shared.next;
  if (next.exists()) shared.inputs.start_load(params, next);
  finish_scores(tiles, work);

  // The update has its own accumulator, since tensor cores would truncate the state at every chunk.
  ptx::Accumulator<kWidth> update;
  ptx::Accumulator<kTokens> z, y;
  const auto v = split(packed_v);
  multiply<kTokens, kTokens>(z, v, tiles.scores.operand<Major::k>(0, kTokens), false);
  multiply<kTokens, kTokens>(y, v, tiles.scores.operand<Major::k>(kTokens, kTokens), false);
  handoff.receive(state);
  const auto s = split<kWidth>(state.values);
  multiply<kTokens, kWidth>(z, s, tiles.queries.operand<Major::k>(), true);
  multiply<kTokens, kWidth>(y, s, tiles.queries.operand<Major::k>(kTokens), true);
  ptx::wgmma_wait_for<kTokens, kGroupsPerProduct>(z);

  const auto u = solve<Major::k>(tiles, z);
  multiply<kWidth, kTokens>(update, v, tiles.keys.operand<Major::mn>(kTokens), false);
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
  handoff.send(state, chunk.is_last ? state_of(params, params.final_states, work)
                                    : state_before(params, work, chunk.first_token + kTokens));

  ptx::wgmma_wait_for<kTokens>(y);
  __syncthreads();
  shared.y().write<T>([&](int i) { return y[i]; });
  __syncthreads();
  Place(params, work, params.value_width).store(params.y, shared.y());
  return next;
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kForwardBlocksPerSm)
    rwkv7_forward(const __grid_constant__ Rwkv7Params params, const __grid_constant__ ChunkQueue queue) {
  auto& shared = shared_memory<ForwardShared>();
  pdl_sync();
  Work work = queue.first_work(shared.next);
  if (work.exists()) shared.inputs.start_load(params, work);
  while (work.exists()) work = forward_chunk<T>(params, queue, shared, work);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
