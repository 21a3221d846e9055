#pragma once

#include "cuda/rwkv/sm90/scores.cuh"
#include "cuda/rwkv/sm90/state.cuh"

// In forward.cuh's terms, with X = [u; v], P = [dz; dy], and D the next state's gradient:
//
//   [du; dv] = K D + A^T [0; dy],   dz = (I - L)^-T du,   dv += A^T [dz; 0],   dS = decay D + Q^T P
//   dA = P X^T, masked,   dQ = P S^T + dA K,   dK = X D^T + dA^T Q
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr int kBackwardBlocksPerSm = 2;

// The inputs that outlive their rows in shared memory.
template <class T>
struct Inputs {
  Packed<T, kTokens> a, r, b, k, v, dy;
};

struct BackwardInputRows : InputRows {
  Rows dy;

  template <class T>
  __device__ __forceinline__ Inputs<T> read() const {
    return {a.read<T>(), r.read<T>(), b.read<T>(), k.read<T>(), v.read<T>(), dy.read<T>()};
  }

  __device__ __forceinline__ void start_load(const Rwkv7BackwardParams& params, const Work& work);
};

struct GradientRows {
  Rows a, r, b, k, w, v;
};

struct BackwardShared {
  ChunkTiles tiles;
  // Once their products are done, the tiles make room for this chunk's results and the next one's inputs.
  union {
    struct {
      SplitTile x, p;
    } values;
    GradientRows gradients;
  };
  union {
    struct {
      SplitTile s, d;
    } states;
    BackwardInputRows inputs;
  };
  TotalDecays totals;
  Work next;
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

// The dot product of each of this thread's two rows in one tile with the same row in another.
__device__ __forceinline__ void dot_rows(float (&dots)[2], const SplitTile& first, const SplitTile& second) {
  float products[2][4] = {};
#pragma unroll
  for (int slice = 0; slice < kWidth / kSliceColumns; ++slice) {
    const auto left = first.ldmatrix<false>(slice_offset(slice));
    const auto right = second.ldmatrix<false>(slice_offset(slice));
    multiply_in_warp(products[0], left, right, 0, 2);
    multiply_in_warp(products[1], left, right, 1, 3);
  }
  const int row = lane_index() / 4;
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    dots[c] =
        warp_shuffle(row % 2 == 0 ? products[c][2 * c] : products[c][(2 * c) + 1], (4 * row) + (row / 2));
  }
}

// From the tiles of S, D, X and P. `on_tiles_free` runs when those four are no longer needed.
template <class T, class OnTilesFree>
__device__ __forceinline__ void differentiate_inputs(Gradients& grads, BackwardShared& shared,
                                                     const Inputs<T>& in, const Factors& factors,
                                                     bool is_weak, const OnTilesFree& on_tiles_free) {
  ChunkTiles& tiles = shared.tiles;
  const auto x = shared.values.x.operand<Major::k>();
  const auto p = shared.values.p.operand<Major::k>();
  ptx::Accumulator<kWidth> d_scores;
  multiply<kWidth, kWidth>(d_scores, p, x, false);
  multiply<kWidth, kWidth>(grads.keys, shared.states.d.operand<Major::k>(), x, false);
  multiply<kWidth, kWidth>(grads.queries, shared.states.s.operand<Major::k>(), p, false);
  const Decays decays = Decays::over(factors.decay);
  const ChunkFactors chunk(factors, decays, is_weak);
  ptx::wgmma_wait_for<kWidth, 2 * kGroupsPerProduct>(d_scores);
  mask_causally(d_scores);
  tiles.scores.store(0, split<kWidth>(d_scores));

  // A token's w scales every term that passes it: from the state or an earlier key, to the next state or a
  // query that is not earlier. Each query or key times its gradient is the sum of its terms.
  float state_terms[2], key_terms[kPerThread];
  const auto terms_of_keys = [&](int i) {
    return chunk.of_keys(i) * fmaf(in.b[i], grads.keys[i], in.k[i] * grads.keys[kPerThread + i]);
  };
  dot_rows(state_terms, shared.states.s, shared.states.d);
  ptx::wgmma_wait_for<kWidth>(grads.keys);
  ptx::pin<kWidth>(grads.queries);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) key_terms[i] = terms_of_keys(i);
  publish_tiles();

  const auto before_decay = [&]() BACKREEL_INLINE_LAMBDA {
    on_tiles_free();
    const auto earlier_keys = Scan<Sum>::over(key_terms);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int c = channel_of(i);
      grads.w[i] =
          fmaf(state_terms[c], is_weak ? 1 : ptx::ex2(factors.log2_total[c]), earlier_keys.before(i));
    }
  };
  if (is_weak) {
    multiply<kWidth, kWidth>(grads.keys, tiles.queries.operand<Major::mn>(),
                             tiles.scores.operand<Major::mn>(), true);
    multiply<kWidth, kWidth>(grads.queries, tiles.keys.operand<Major::mn>(), tiles.scores.operand<Major::k>(),
                             true);
    before_decay();
    ptx::wgmma_wait_for<kWidth>(grads.keys);
    ptx::pin<kWidth>(grads.queries);
  } else {
    before_decay();
  }

  // The later queries' terms, less those that they have from keys which are not earlier.
  float later_terms[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float to_queries = terms_of_keys(i) - key_terms[i];
    grads.queries[i] *= chunk.of_a(i);
    grads.queries[kPerThread + i] *= chunk.of_r(i);
    grads.keys[i] *= chunk.of_keys(i);
    grads.keys[kPerThread + i] *= chunk.of_keys(i);
    const float own = fmaf(in.r[i], grads.queries[kPerThread + i], -to_queries);
    later_terms[i] = fmaf(in.a[i], grads.queries[i], own);
    grads.w[i] += own;
  }
  const auto later = Scan<Sum>::over(later_terms);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) grads.w[i] += later.after(i);
  if (is_weak) return;

  // Each warp reads back only what it has stored.
  auto& rows = reinterpret_cast<OperandRows&>(tiles.queries);
  in.a.store_transposed(rows.a.address());
  in.r.store_transposed(rows.r.address());
  in.b.store_transposed(rows.b.address());
  in.k.store_transposed(rows.k.address());
  __syncwarp();
  add_gradients_by_levels<T>(grads, factors, rows, tiles.scores);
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

// Returns the next work item, whose loads it has started.
template <class T>
__device__ __forceinline__ Work backward_chunk(const Rwkv7BackwardParams& params, const ChunkQueue& queue,
                                               BackwardShared& shared, const Work& work) {
  const Rwkv7Params& forward = params.forward;
  ChunkTiles& tiles = shared.tiles;
  const unsigned next_ticket = threadIdx.x == 0 ? queue.claim() : 0;
  finish_loads();
  Factors factors;
  factors.read<T>(forward, work, shared.inputs);

  // Forward again, as far as u.
  State state;
  Inputs<T> in;
  const bool is_weak = score<T>(tiles, shared.totals, factors, shared.inputs, [&]() BACKREEL_INLINE_LAMBDA {
    state.load(forward, saved_state(forward, work));
    if (threadIdx.x == 0) shared.next = queue.work_for(next_ticket);
    in = shared.inputs.read<T>();
  });
  const auto v = split(in.v);
  const auto dy = split(in.dy);
  shared.values.x.store_transposed(kTokens, v);
  shared.values.p.store_transposed(kTokens, dy);
  finish_scores(tiles, work);
  const auto s = split<kWidth>(state.values);
  ptx::Accumulator<kTokens> z;
  multiply<kTokens, kTokens>(z, v, tiles.scores.operand<Major::k>(0, kTokens), false);
  multiply<kTokens, kWidth>(z, s, tiles.queries.operand<Major::k>(), true);
  shared.states.s.store_transposed(0, s);
  float* const d_state = state_of(forward, params.d_initial_states, work);
  Handoff handoff(forward, queue, work,
                  work.chunk.step == 0 ? state_of(forward, params.d_final_states, work) : d_state);
  State gradient;
  handoff.try_receive(gradient);
  ptx::wgmma_wait_for<kTokens>(z);
  shared.values.x.store_transposed(0, solve<Major::k>(tiles, z));

  ptx::Accumulator<kTokens> du, dv;
  multiply<kTokens, kTokens>(du, dy, tiles.scores.operand<Major::mn>(kTokens), false);
  multiply<kTokens, kTokens>(dv, dy, tiles.scores.operand<Major::mn>(kTokens, kTokens), false);
  handoff.receive(gradient);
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
  handoff.send(gradient, d_state);
  ptx::wgmma_wait_for<kTokens>(dv);
  const auto rounded_dv = Packed<T, kTokens>::rounded([&](int i) { return dv[i]; });
  publish_tiles();

  const Work next = shared.next;
  Gradients grads;
  differentiate_inputs(grads, shared, in, factors, is_weak, [&]() BACKREEL_INLINE_LAMBDA {
    if (next.exists()) shared.inputs.start_load(params, next);
    rounded_dv.store_transposed(shared.gradients.v.address());
  });
  store_gradients<T>(params, work, shared.gradients, grads);
  return next;
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kBackwardBlocksPerSm)
    rwkv7_backward(const __grid_constant__ Rwkv7BackwardParams params,
                   const __grid_constant__ ChunkQueue queue) {
  auto& shared = shared_memory<BackwardShared>();
  pdl_sync();
  Work work = queue.first_work(shared.next);
  if (work.exists()) shared.inputs.start_load(params, work);
  while (work.exists()) work = backward_chunk<T>(params, queue, shared, work);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
