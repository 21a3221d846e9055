#pragma once

#include "cuda/rwkv/sm90/scores.cuh"

// The gradients of r, w, k, a and b, once backward has the tiles of X, P, S and D.
//
// A token's w scales every term that passes it: from the state or an earlier key, to the next state or a
// query that is not earlier. A query or key times its gradient is the sum of the terms that it is part of.
namespace backreel::detail::gpu::rwkv_sm90 {

struct ValueTiles {
  SplitTile x, p;
};

struct StateTiles {
  SplitTile s, d;
};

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

// From the gradients of the scaled operands to those of the inputs.
__device__ __forceinline__ void unscale(Gradients& grads, const ChunkFactors& chunk) {
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    grads.queries[i] *= chunk.of_a(i);
    grads.queries[kPerThread + i] *= chunk.of_r(i);
    grads.keys[i] *= chunk.of_keys(i);
    grads.keys[kPerThread + i] *= chunk.of_keys(i);
  }
}

template <class T>
__device__ float key_terms(const Gradients& grads, const Operands<T>& in, int i) {
  return fmaf(in.b[i], grads.keys[i], in.k[i] * grads.keys[kPerThread + i]);
}

// Sets dw to `earlier`, plus the terms of the queries that are not earlier, less `excess` of the same tokens.
template <class T, class Earlier, class Excess>
__device__ __forceinline__ void sum_terms(Gradients& grads, const Operands<T>& in, const Earlier& earlier,
                                          const Excess& excess) {
  float terms[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float own = fmaf(in.r[i], grads.queries[kPerThread + i], -excess(i));
    grads.w[i] = earlier(i) + own;
    terms[i] = fmaf(in.a[i], grads.queries[i], own);  // An a reads the state before its own token's decay.
  }
  const auto sums = Scan<Sum>::over(terms);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) grads.w[i] += sums.after(i);
}

// dw before any score's gradient is in. Under a strong decay dw is far smaller than the terms that do not
// pass it, so nothing here subtracts.
template <class T>
__device__ __forceinline__ void sum_state_terms(Gradients& grads, const Operands<T>& in,
                                                const Factors& factors, const float (&undecayed)[2]) {
  float to_state[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) to_state[i] = key_terms(grads, in, i);
  const auto keys = Scan<Sum>::over(to_state);
  const auto earlier = [&](int i) {
    return fmaf(undecayed[channel_of(i)], ptx::ex2(factors.log2_total[channel_of(i)]), keys.before(i));
  };
  sum_terms(grads, in, earlier, [](int /*i*/) { return 0.F; });
}

// `on_tiles_free` runs once no warp needs the value tiles or the state tiles.
template <class T, class OnTilesFree>
__device__ __forceinline__ void differentiate_inputs(Gradients& grads, ChunkTiles& tiles,
                                                     const ValueTiles& values, const StateTiles& states,
                                                     const Operands<T>& in, const Factors& factors,
                                                     bool is_weak, const OnTilesFree& on_tiles_free) {
  ptx::Accumulator<kWidth> d_scores;
  multiply<kWidth, kWidth>(d_scores, values.p.operand<Major::k>(), values.x.operand<Major::k>(), false);
  float state_terms[2];
  multiply<kWidth, kWidth>(grads.keys, states.d.operand<Major::k>(), values.x.operand<Major::k>(), false);
  ptx::wgmma_wait_for<kWidth, kGroupsPerProduct>(d_scores);
  mask_causally(d_scores);
  tiles.scores.store(0, split<kWidth>(d_scores));
  multiply<kWidth, kWidth>(grads.queries, states.s.operand<Major::k>(), values.p.operand<Major::k>(), false);
  const Decays decays = Decays::over(factors.decay);
  ptx::wgmma_wait_for<kWidth>(grads.keys);
  ptx::pin<kWidth>(grads.queries);
  dot_rows(state_terms, states.s, states.d);
  publish_tiles();

  if (is_weak) {
    // Every key counts as earlier at first, and the terms of those that are not come off at the end.
    const ChunkFactors chunk(factors, decays, true);
    float to_state[2] = {};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      to_state[channel_of(i)] = fmaf(chunk.of_keys(i), key_terms(grads, in, i), to_state[channel_of(i)]);
    multiply<kWidth, kWidth>(grads.keys, tiles.queries.operand<Major::mn>(),
                             tiles.scores.operand<Major::mn>(), true);
    multiply<kWidth, kWidth>(grads.queries, tiles.keys.operand<Major::mn>(), tiles.scores.operand<Major::k>(),
                             true);
    on_tiles_free();
#pragma unroll
    for (int c = 0; c < 2; ++c) state_terms[c] += warp_reduce<4>(to_state[c], Sum{});
    ptx::wgmma_wait_for<kWidth>(grads.keys);
    ptx::pin<kWidth>(grads.queries);
    unscale(grads, chunk);
    sum_terms(
        grads, in, [&](int i) { return state_terms[channel_of(i)]; },
        [&](int i) { return key_terms(grads, in, i); });
  } else {
    on_tiles_free();
    // The inputs leave the registers for a tile that is now free. A warp reads back only its own part.
    auto& rows = reinterpret_cast<OperandRows&>(tiles.queries);
    in.a.store_transposed(rows.a.address());
    in.r.store_transposed(rows.r.address());
    in.b.store_transposed(rows.b.address());
    in.k.store_transposed(rows.k.address());
    __syncwarp();
    unscale(grads, ChunkFactors(factors, decays, false));
    sum_state_terms(grads, rows.read<T>(), factors, state_terms);
    add_gradients_by_levels<T>(grads, factors, rows, tiles.scores);
    add_undecayed_gradients(grads, rows.read<T>(), factors.scale, tiles.scores);
  }
}

}  // namespace backreel::detail::gpu::rwkv_sm90
