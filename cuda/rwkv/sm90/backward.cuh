#pragma once

#include "cuda/rwkv/sm90/gradients.cuh"
#include "cuda/rwkv/sm90/state.cuh"

// In forward.cuh's terms, with X = [u; v], P = [dz; dy], and D the next state's gradient:
//
//   [du; dv] = K D + A^T [0; dy],   dz = (I - L)^-T du,   dv += A^T [dz; 0],   dS = decay D + Q^T P
//   dA = P X^T, masked,   dQ = P S^T + dA K,   dK = X D^T + dA^T Q
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr Occupancy kBackwardOccupancy{.blocks_per_sm = 2, .blocks_per_state = 4};

struct BackwardArguments {
  TensorMaps in, grads;
  CUtensorMap dy;
  Rwkv7BackwardParams params;
  ChunkQueue queue;

  __device__ void locate_states(Work& work) const {
    const Rwkv7Params& forward = params.forward;
    work.to = work.part_of(forward, params.d_initial_states);
    work.from = work.chunk.step == 0 ? work.part_of(forward, params.d_final_states) : work.to;
    work.saved = work.chunk.is_last ? work.part_of(forward, forward.initial_states)
                                    : work.state_before(forward, work.chunk.first_token);
  }
};

struct BackwardRows : TensorRows {
  Rows dy;
};

struct BackwardShared {
  ChunkTiles tiles;
  // Once their products are done, the tiles make room for this chunk's results and the next one's inputs.
  union {
    ValueTiles values;
    TensorRows gradients;
  };
  union {
    StateTiles states;
    BackwardRows inputs;
  };
  TotalDecays totals;
  Agenda agenda;

  __device__ __forceinline__ void start_load(const BackwardArguments& arguments, int turn) {
    const Rwkv7Params& params = arguments.params.forward;
    const Work& work = agenda.work(turn);
    if (!is_producer_warp() || !work.exists()) return;
    inputs.start_load(params, arguments.in, work, agenda.inputs_barrier(), 1);
    if (!ptx::elect_one()) return;
    ptx::tma_load(&inputs.dy, arguments.dy, work.coordinates(), agenda.inputs_barrier());
    if (work.saved == nullptr) return;
    ptx::bulk_prefetch(work.saved, static_cast<int>(params.width * params.value_width * sizeof(float)));
  }
};

static_assert(kBackwardOccupancy.fits(sizeof(BackwardShared)));

// dv is in its rows already.
template <class T>
__device__ __forceinline__ void store_gradients(const BackwardArguments& arguments, const Work& work,
                                                TensorRows& rows, const Gradients& grads) {
  const Rwkv7Params& params = arguments.params.forward;
  rows.a.write<T>([&](int i) { return grads.queries[i]; });
  rows.r.write<T>([&](int i) { return grads.queries[kPerThread + i]; });
  rows.b.write<T>([&](int i) { return grads.keys[i]; });
  rows.k.write<T>([&](int i) { return grads.keys[kPerThread + i]; });
  if (params.w_dtype == f32) {
    for_each_f32(params, work, arguments.params.grads.w,
                 [&](int i, float* element) { __stcs(element, grads.w[i]); });
  } else {
    rows.w.write<T>([&](int i) { return grads.w[i]; });
  }
  publish_tiles();
  if (is_producer()) rows.start_store(params, arguments.grads, work);
}

template <class T>
__device__ __forceinline__ void backward_chunk(const BackwardArguments& arguments, BackwardShared& shared,
                                               int turn) {
  const Rwkv7Params& params = arguments.params.forward;
  ChunkTiles& tiles = shared.tiles;
  const Work& work = shared.agenda.work(turn);
  shared.agenda.inputs_barrier().wait(turn);
  Factors factors;
  factors.read<T>(params, work, shared.inputs);

  // Forward again, as far as u.
  State state;
  Operands<T> in;
  Packed<T, kTokens> packed_v, packed_dy;
  const bool is_weak = score<T>(tiles, shared.totals, factors, shared.inputs, [&]() BACKREEL_INLINE_LAMBDA {
    state.load(params, work.saved, !work.chunk.is_last);
    in = shared.inputs.read<T>();
    packed_v = shared.inputs.v.read<T>();
    packed_dy = shared.inputs.dy.read<T>();
  });
  shared.agenda.look_ahead(arguments, turn);
  if (is_producer()) ptx::tma_store_wait<0>();
  const Work held = work;  // In registers, since a handoff waits for whatever reads it.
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
  State gradient{};
  const bool has_arrived = shared.agenda.has_state_arrived();
  if (has_arrived) gradient.load(params, held.from, held.chunk.step > 0);
  ptx::wgmma_wait_for<kTokens>(z);
  shared.values.x.store_transposed(0, solve<Major::k>(tiles, z));

  // From the gradient of the next state to that of this one.
  ptx::Accumulator<kTokens> du, dv;
  multiply<kTokens, kTokens>(du, dy, tiles.scores.operand<Major::mn>(kTokens), false);
  multiply<kTokens, kTokens>(dv, dy, tiles.scores.operand<Major::mn>(kTokens, kTokens), false);
  if (!has_arrived) {
    held.wait();
    gradient.load(params, held.to, true);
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

  if (held.chunk.tokens > 0) {  // As in forward.
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      gradient.values[i] =
          fmaf(shared.totals.of_state[first_column() + column_step(i)], gradient.values[i], update[i]);
    }
  }
  gradient.store(params, held.to, !held.chunk.is_last);
  held.signal();
  ptx::wgmma_wait_for<kTokens>(dv);
  const auto rounded_dv = Packed<T, kTokens>::rounded([&](int i) { return dv[i]; });
  publish_tiles();

  Gradients grads;
  differentiate_inputs(grads, tiles, shared.values, shared.states, in, factors, is_weak,
                       [&]() BACKREEL_INLINE_LAMBDA {
                         shared.start_load(arguments, turn + 1);
                         rounded_dv.store_transposed(shared.gradients.v.address());
                       });
  store_gradients<T>(arguments, work, shared.gradients, grads);
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kBackwardOccupancy.blocks_per_sm)
    rwkv7_backward(const __grid_constant__ BackwardArguments arguments) {
  auto& shared = shared_memory<BackwardShared>();
  pdl_sync();
  shared.agenda.start(arguments);
  shared.start_load(arguments, 0);
  for (int turn = 0; shared.agenda.work(turn).exists(); ++turn) backward_chunk<T>(arguments, shared, turn);
  if (is_producer()) ptx::tma_store_wait<0>();
}

}  // namespace backreel::detail::gpu::rwkv_sm90
