#pragma once

#include "cuda/rwkv/sm90/inverse.cuh"
#include "cuda/rwkv/sm90/strong_decay.cuh"

// What both passes compute from a chunk's inputs alone, before its state arrives.
namespace backreel::detail::gpu::rwkv_sm90 {

struct ChunkTiles {
  // a, then scale * r, each decayed from the chunk's start.
  SplitTile queries;
  // b, then k, each decayed to the chunk's end. A weak decay's total is divided out, so that a query times a
  // key has just the decay between them.
  SplitTile keys;
  // The queries times the keys, masked. In place of the quadrant L = a b^T it has the inverse of I - L.
  SplitTile scores;
};

// Each channel's decay over the chunk, and what the keys' product still lacks of it.
struct TotalDecays {
  float of_state[kWidth], of_update[kWidth];
};

// The factors of the queries and keys in ChunkTiles.
struct ChunkFactors {
  const Factors& factors;
  const Decays& decays;
  float boost[2];

  __device__ ChunkFactors(const Factors& of_tokens, const Decays& whole_chunk, bool is_weak)
      : factors(of_tokens),
        decays(whole_chunk),
        boost{is_weak ? ptx::ex2(-factors.log2_total[0]) : 1,
              is_weak ? ptx::ex2(-factors.log2_total[1]) : 1} {}

  __device__ float of_a(int i) const { return decays.before(i); }
  __device__ float of_r(int i) const { return decays.before(i) * factors.decay[i] * factors.scale; }
  __device__ float of_keys(int i) const { return decays.after(i) * boost[channel_of(i)]; }

  template <class T>
  __device__ __forceinline__ void store_operands(ChunkTiles& tiles, const OperandRows& rows) const {
    const Operands<T> in = rows.read<T>();
    tiles.queries.store_transposed(0, split<kTokens>([&](int i) { return in.a[i] * of_a(i); }));
    tiles.queries.store_transposed(kTokens, split<kTokens>([&](int i) { return in.r[i] * of_r(i); }));
    tiles.keys.store_transposed(0, split<kTokens>([&](int i) { return in.b[i] * of_keys(i); }));
    tiles.keys.store_transposed(kTokens, split<kTokens>([&](int i) { return in.k[i] * of_keys(i); }));
  }
};

// An r sees its own token's keys, and an a only earlier ones. A select also removes what overflowed.
__device__ __forceinline__ void mask_causally(ptx::Accumulator<kWidth>& scores) {
  const int end = unhoisted((first_row() % kTokens) + (first_row() / kTokens) - first_column());
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    if ((column_step(i) % kTokens) - row_step(i) >= end) scores[i] = 0;
  }
}

// Fills the tiles and the totals, and returns whether the decay is weak. The caller must publish the tiles.
// `meanwhile` runs while the tensor cores work, and is the last to read the rows.
template <class T, class Meanwhile>
__device__ __forceinline__ bool score(ChunkTiles& tiles, TotalDecays& totals, const Factors& factors,
                                      const OperandRows& rows, const Meanwhile& meanwhile) {
  const bool is_weak = __syncthreads_and(factors.is_weak);
  if (lane_index() % 4 == 0) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float total = ptx::ex2(factors.log2_total[c]);
      totals.of_state[first_row() + (8 * c)] = total;
      totals.of_update[first_row() + (8 * c)] = is_weak ? total : 1;
    }
  }
  ptx::Accumulator<kWidth> scores;
  if (is_weak) {
    ChunkFactors(factors, Decays::over(factors.decay), true).store_operands<T>(tiles, rows);
    publish_tiles();
    multiply<kWidth, kWidth>(scores, tiles.queries.operand<Major::k>(), tiles.keys.operand<Major::k>(),
                             false);
    meanwhile();
    ptx::wgmma_wait_for<kWidth>(scores);
  } else {
    Decays decays(factors.decay);
    score_by_levels<T>(scores, decays, factors, rows, tiles.queries, tiles.keys);
    ChunkFactors(factors, decays, false).store_operands<T>(tiles, rows);
    meanwhile();
  }

  mask_causally(scores);
  tiles.scores.store(0, split<kWidth>(scores));
  if (uniform_warp_index() < kInverseWarps) invert(tiles.scores, scores);
  return is_weak;
}

// u = (I - L)^-1 z is what each token's a reads from the state before it. Major::mn transposes the inverse.
template <Major Order>
__device__ __forceinline__ auto solve(const ChunkTiles& tiles, float* z) {
  ptx::Accumulator<kTokens> u;
  multiply<kTokens, kTokens>(u, split<kTokens>(z), tiles.scores.operand<Order>(), false);
  ptx::wgmma_wait_for<kTokens>(u);
  return split<kTokens>(u);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
