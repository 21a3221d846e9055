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
  float total_decays[kWidth];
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
  const auto v = split(shared.inputs.v.read<T>());

  State state;
  Handoff handoff(params, queue, work,
                  chunk.step == 0 ? state_of(params, params.initial_states, work)
                                  : state_before(params, work, chunk.first_token));
  const bool is_weak = score(tiles, shared.total_decays, Inputs<T>(params, work, shared.inputs),
                             shared.inputs, [&]() BACKREEL_INLINE_LAMBDA {
                               if (threadIdx.x == 0) shared.next = queue.work_for(next_ticket);
                               handoff.try_receive(state);
                             });
  const Work next = shared.next;
  if (next.exists()) shared.inputs.start_load(params, next);
  finish_scores(tiles, work);

  // The update has its own accumulator, since tensor cores would truncate the state at every chunk.
  ptx::Accumulator<kWidth> z_and_y, update;
  multiply<kWidth, kTokens>(z_and_y, v, tiles.scores.operand<Major::k>(0, kTokens), false);
  multiply<kWidth, kTokens>(update, v, tiles.keys.operand<Major::mn>(kTokens), false);
  handoff.receive(state);
  multiply<kWidth, kWidth>(z_and_y, split<kWidth>(state.values), tiles.queries.operand<Major::k>(), true);
  ptx::wgmma_wait_for<kWidth>(z_and_y);

  const auto u = solve(tiles, z_and_y);
  ptx::Accumulator<kTokens> y;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) y[i] = z_and_y[kPerThread + i];
  ptx::pin<kTokens>(y);
  multiply<kWidth, kTokens>(update, u, tiles.keys.operand<Major::mn>(), true);
  multiply<kTokens, kTokens>(y, u, tiles.scores.operand<Major::k>(kTokens), true);
  ptx::wgmma_wait_for<kWidth, kGroupsPerProduct>(update);

  if (chunk.tokens > 0) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const float decay = shared.total_decays[column_of(i)];
      state.values[i] = fmaf(decay, state.values[i], is_weak ? decay * update[i] : update[i]);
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
  extern __shared__ ForwardShared forward_shared[];
  ForwardShared& shared = forward_shared[0];
  pdl_sync();
  Work work = queue.first_work(shared.next);
  if (work.exists()) shared.inputs.start_load(params, work);
  while (work.exists()) work = forward_chunk<T>(params, queue, shared, work);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
