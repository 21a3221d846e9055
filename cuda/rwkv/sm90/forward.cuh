#pragma once

#include "cuda/rwkv/sm90/scores.cuh"
#include "cuda/rwkv/sm90/state.cuh"

// With the queries Q, keys K and scores A of ChunkTiles, and the state S before a chunk:
//
//   [z; y] = Q S + A [0; v],   u = (I - L)^-1 z,   y += A [u; 0],   next S = decay S + K^T [u; v]
//
// The kernel computes the transposes, so that each result is the next product's left operand, in registers.
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr Occupancy kForwardOccupancy{.blocks_per_sm = 3, .blocks_per_state = 4};

struct ForwardArguments {
  TensorMaps in;
  CUtensorMap y;
  Rwkv7Params params;
  ChunkQueue queue;

  __device__ void locate_states(Work& work) const {
    const Chunk& chunk = work.chunk;
    work.from = chunk.step == 0 ? work.part_of(params, params.initial_states)
                                : work.state_before(params, chunk.first_token);
    work.to = chunk.is_last ? work.part_of(params, params.final_states)
                            : work.state_before(params, chunk.first_token + kTokens);
  }
};

struct ForwardShared {
  union {
    ChunkTiles tiles;
    Rows y;
  };
  TensorRows inputs;
  TotalDecays totals;
  Agenda agenda;

  __device__ __forceinline__ void start_load(const ForwardArguments& arguments, int turn) {
    if (!is_producer_warp() || !agenda.work(turn).exists()) return;
    inputs.start_load(arguments.params, arguments.in, agenda.work(turn), agenda.inputs_barrier(), 0);
  }
};

static_assert(kForwardOccupancy.fits(sizeof(ForwardShared)));

template <class T>
__device__ __forceinline__ void forward_chunk(const ForwardArguments& arguments, ForwardShared& shared,
                                              int turn) {
  const Rwkv7Params& params = arguments.params;
  ChunkTiles& tiles = shared.tiles;
  shared.agenda.inputs_barrier().wait(turn);
  Factors factors;
  factors.read<T>(params, shared.agenda.work(turn), shared.inputs);
  if (is_producer()) ptx::tma_store_wait<0>();  // The last y lies in the tiles.
  Packed<T, kTokens> packed_v;
  score<T>(tiles, shared.totals, factors, shared.inputs,
           [&]() BACKREEL_INLINE_LAMBDA { packed_v = shared.inputs.v.read<T>(); });
  shared.agenda.look_ahead(arguments, turn);
  const Work work = shared.agenda.work(turn);
  publish_tiles();

  State state{};
  const bool has_arrived = shared.agenda.has_state_arrived();
  if (has_arrived) state.load(params, work.from, work.chunk.step > 0);
  shared.start_load(arguments, turn + 1);

  // The update has its own accumulator, since tensor cores would truncate the state at every chunk.
  ptx::Accumulator<kWidth> update;
  ptx::Accumulator<kTokens> z, y;
  const auto v = split(packed_v);
  multiply<kTokens, kTokens>(z, v, tiles.scores.operand<Major::k>(0, kTokens), false);
  multiply<kTokens, kTokens>(y, v, tiles.scores.operand<Major::k>(kTokens, kTokens), false);
  multiply<kWidth, kTokens>(update, v, tiles.keys.operand<Major::mn>(kTokens), false);
  if (!has_arrived) {
    work.wait();
    state.load(params, work.from, true);
  }
  const auto s = split<kWidth>(state.values);
  multiply<kTokens, kWidth>(z, s, tiles.queries.operand<Major::k>(), true);
  multiply<kTokens, kWidth>(y, s, tiles.queries.operand<Major::k>(kTokens), true);
  ptx::wgmma_wait_for<kTokens, kGroupsPerProduct>(z);

  const auto u = solve<Major::k>(tiles, z);
  multiply<kWidth, kTokens>(update, u, tiles.keys.operand<Major::mn>(), true);
  multiply<kTokens, kTokens>(y, u, tiles.scores.operand<Major::k>(kTokens), true);
  ptx::wgmma_wait_for<kWidth, kGroupsPerProduct>(update);

  if (work.chunk.tokens > 0) {  // An empty sequence keeps its state's very bits.
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const int channel = first_column() + column_step(i);
      state.values[i] = fmaf(shared.totals.of_state[channel], state.values[i],
                             shared.totals.of_update[channel] * update[i]);
    }
  }
  state.store(params, work.to, !work.chunk.is_last);
  work.signal();

  ptx::wgmma_wait_for<kTokens>(y);
  __syncthreads();
  shared.y.write<T>([&](int i) { return y[i]; });
  publish_tiles();
  if (is_producer()) {
    ptx::tma_store(arguments.y, work.coordinates(), &shared.y);
    ptx::tma_store_commit();
  }
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kForwardOccupancy.blocks_per_sm)
    rwkv7_forward(const __grid_constant__ ForwardArguments arguments) {
  auto& shared = shared_memory<ForwardShared>();
  pdl_sync();
  shared.agenda.start(arguments);
  shared.start_load(arguments, 0);
  for (int turn = 0; shared.agenda.work(turn).exists(); ++turn) forward_chunk<T>(arguments, shared, turn);
  if (is_producer()) ptx::tma_store_wait<0>();
}

}  // namespace backreel::detail::gpu::rwkv_sm90
