#pragma once

#include "cuda/rwkv/sm90/scan.cuh"

// The scores and their gradients, for a chunk whose decay is too strong to divide by.
//
// Two different tokens lie in sibling blocks at exactly one level. There the earlier block's keys decay to
// the boundary between the two, and the later block's queries decay from it. So no factor is above 1.
namespace backreel::detail::gpu::rwkv_sm90 {

// Calls body(size) for blocks of each size that so many tokens have. The levels within an octet of tokens
// share their code, since with five copies backward would overflow the instruction cache.
template <class Body>
__device__ __forceinline__ void for_each_level(int tokens, const Body& body) {
#pragma unroll 1
  for (int size = 1; size < 8; size *= 2) body(size & 7);  // The mask tells the compiler that range.
  if (tokens > 8) body(8);
  if (tokens > 16) body(16);
}

// One level's operands. A token takes part as a query or as a key, so two matrices hold all four: side 0 has
// a or b, and side 1 has r or k.
template <class T>
class Level {
 public:
  __device__ __forceinline__ Level(const OperandRows& rows, const Factors& factors, const Decays& decays,
                                   int size)
      : factors_(factors), decays_(decays), size_(size) {
    // A lane gives ldmatrix the row of one token, so it can choose between the token's query and its key.
#pragma unroll
    for (int slice = 0; slice < kTokens / kSliceColumns; ++slice) {
      const int offset = transposed_slice_offset(slice);
      const uint32_t first = (offset & (size * kSwizzleBytes)) != 0 ? rows.a.address() : rows.b.address();
      unscaled_[0].slices[slice] = ptx::ldmatrix<true>(first + offset);
      unscaled_[1].slices[slice] = ptx::ldmatrix<true>(first + sizeof(Rows) + offset);
    }
  }

  __device__ float factor(int side, int i) const {
    if (!is_later(i, size_)) return decays_.after(i, size_);
    return side == 0 ? decays_.before(i, size_)
                     : decays_.before(i, size_) * factors_.decay[i] * factors_.scale;
  }
  __device__ float value(int side, int i) const { return unscaled_[side][i] * factor(side, i); }
  __device__ __forceinline__ auto operand(int side) const {
    return split<kTokens>([&](int i) { return value(side, i); });
  }

 private:
  const Factors& factors_;
  const Decays& decays_;
  int size_;
  Packed<T, kTokens> unscaled_[2];
};

// Leaves anything in the scores that the causal mask hides. `decays` goes from blocks of one token to the
// whole chunk, and the two tiles are scratch.
template <class T>
__device__ __forceinline__ void score_by_levels(ptx::Accumulator<kWidth>& scores, Decays& decays,
                                                const Factors& factors, const OperandRows& rows,
                                                SplitTile& even, SplitTile& odd) {
  // A token's own key has not decayed.
  using Undecayed = ptx::SwizzledOperand<TmaTile<T, 2 * kTokens>, Major::k>;
  ptx::wgmma_group<kWidth, kWidth / kSliceColumns>(scores, Undecayed{rows.a.address()},
                                                   Undecayed{rows.b.address()}, 0, false);
  ptx::wgmma_wait_for<kWidth>(scores);
#pragma unroll
  for (float& score : scores) score *= factors.scale;

  for_each_level(kTokens, [&](int size) BACKREEL_INLINE_LAMBDA {
    SplitTile& tile = size == 2 || size == 8 ? odd : even;
    const Level<T> level(rows, factors, decays, size);
    tile.store_transposed(0, level.operand(0));
    tile.store_transposed(kTokens, level.operand(1));
    publish_tiles();
    ptx::Accumulator<kWidth> products;
    multiply<kWidth, kWidth>(products, tile.operand<Major::k>(), tile.operand<Major::k>(), false);
    decays.merge(size);
    ptx::wgmma_wait_for<kWidth>(products);
    // Pairs that part at a higher level are overwritten there.
    const unsigned apart = unhoisted((first_row() % kTokens) ^ first_column());
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if ((apart ^ row_step(i) ^ (column_step(i) % kTokens)) >= size) scores[i] = products[i];
    }
  });
  __syncthreads();
}

// The gradients of the inputs that have K channels, as one thread holds them.
struct Gradients {
  float queries[2 * kPerThread];  // Of a, then r.
  float keys[2 * kPerThread];     // Of b, then k.
  float w[kPerThread];
};

// The scores' gradients between two octets of tokens, as the right operand for the gradient of octet `to`.
// Register 2 * to's side + from's side holds that pair of sides.
__device__ __forceinline__ Split<ptx::Fragment> couplings(const SplitTile& d_scores, unsigned lane, int size,
                                                          int to, int from) {
  const auto offset = [&](int query, int query_side, int key, int key_side) {
    const int first = swizzled_offset((query_side * kTokens) + (lane % 8), key_side * kTokens / 8);
    return (first ^ (16 * key)) + (8 * query * kSwizzleBytes);
  };
  const int as_query = offset(to, lane / 16, from, lane / 8 % 2);
  const int as_key = offset(from, lane / 8 % 2, to, lane / 16);
  if (to != from) return to > from ? d_scores.ldmatrix<false>(as_query) : d_scores.ldmatrix<true>(as_key);

  // The causal mask has left zeros above the diagonal, so an OR joins the two triangles.
  const auto is_at_level = [&](int i) { return (((lane / 4) ^ ((2 * (lane % 4)) + i)) & -size) == size; };
  const uint32_t mask = (is_at_level(0) ? 0xffff : 0) | (is_at_level(1) ? 0xffff0000 : 0);
  Split<ptx::Fragment> both = d_scores.ldmatrix<false>(as_query);
  const Split<ptx::Fragment> transposed = d_scores.ldmatrix<true>(as_key);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    both.hi.registers[i] = (both.hi.registers[i] | transposed.hi.registers[i]) & mask;
    both.lo.registers[i] = (both.lo.registers[i] | transposed.lo.registers[i]) & mask;
  }
  return both;
}

// Adds what reaches the inputs through the scores of a token's r with its own keys.
template <class T>
__device__ __forceinline__ void add_undecayed_gradients(Gradients& grads, const Operands<T>& in, float scale,
                                                        const SplitTile& d_scores) {
  const int column = unhoisted(first_column()) & 6;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int token = column + column_step(i);
    const float with_b = scale * d_scores.at(kTokens + token, token);
    const float with_k = scale * d_scores.at(kTokens + token, kTokens + token);
    grads.queries[kPerThread + i] += fmaf(with_b, in.b[i], with_k * in.k[i]);
    grads.keys[i] = fmaf(with_b, in.r[i], grads.keys[i]);
    grads.keys[kPerThread + i] = fmaf(with_k, in.r[i], grads.keys[kPerThread + i]);
  }
}

// The same for all other scores. Each warp works alone, on its own channels.
template <class T>
__device__ __forceinline__ void add_gradients_by_levels(Gradients& grads, const Factors& factors,
                                                        const OperandRows& rows, const SplitTile& d_scores) {
  Decays decays(factors.decay);
  for_each_level(factors.tokens, [&](int size) BACKREEL_INLINE_LAMBDA {
    const Level<T> level(rows, factors, decays, size);
    const unsigned lane = unhoisted(lane_index());
    // A slice is one octet of tokens: its side 0, then its side 1.
    const auto octets = split<kWidth>([&](int i) { return level.value(i / 4 % 2, (4 * (i / 8)) + (i % 4)); });
    float terms[kPerThread];  // Each operand times its gradient, which is the gradient of its log factor.
#pragma unroll
    for (int to = 0; to < kTokens / 8; ++to) {
      float d[2][4] = {};
#pragma unroll
      for (int from = 0; from < kTokens / 8; ++from) {
        if (from == to ? size >= 8 : size != ((from ^ to) == 1 ? 8 : 16)) continue;
        const Split<ptx::Fragment> operand{octets.hi.slices[from], octets.lo.slices[from]};
        const Split<ptx::Fragment> coupling = couplings(d_scores, lane, size, to, from);
        multiply_in_warp(d[0], operand, coupling, 0, 1);
        multiply_in_warp(d[1], operand, coupling, 2, 3);
      }
#pragma unroll
      for (int i = 4 * to; i < 4 * (to + 1); ++i) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          float& query = grads.queries[(side * kPerThread) + i];
          float& key = grads.keys[(side * kPerThread) + i];
          if (is_later(i, size)) {
            query = fmaf(d[side][i % 4], level.factor(side, i), query);
          } else {
            key = fmaf(d[side][i % 4], level.factor(side, i), key);
          }
        }
        const float second_term = d[1][i % 4] * level.value(1, i);
        terms[i] = fmaf(d[0][i % 4], level.value(0, i), second_term);
        if (is_later(i, size)) grads.w[i] += second_term;
      }
    }
    const auto sums = Scan<Sum>::over(terms, size);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      grads.w[i] += is_later(i, size) ? sums.after(i, size) : sums.before(i, size);
    }
    decays.merge(size);
  });
}

}  // namespace backreel::detail::gpu::rwkv_sm90
