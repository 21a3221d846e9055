#pragma once

#include <limits>

#include "core/cpu/prefetcher.h"
#include "core/cpu/simd/vectors.h"

// The filter's microkernel. A score is a packed point's bias, minus its dot product with the packed query. It
// is exact, and orders a query's packed points by distance.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

constexpr int64_t kTileQueries = kRegisters == 32 ? 12 : 6;
constexpr int64_t kPanelPoints = 2 * kLanes<int32_t>;
constexpr int64_t kMaxBlockPoints = 512;

struct BlockScores {
  std::array<std::array<int32_t, kMaxBlockPoints>, kTileQueries> all;
  std::array<Ints, kTileQueries> min;  // Per lane.
};

// `queries` is [pairs, kTileQueries], negated. Each panel is [1 + pairs, kPanelPoints], and starts with the
// biases. Only the first `Queries` are scored.
template <int64_t Queries, Ints (*AddProducts)(Ints, Ints, Ints)>
[[gnu::noinline]] void score_block(const int32_t* queries, const int32_t* panel, int64_t pairs,
                                   int64_t points, BlockScores& scores) {
  constexpr int64_t kStep = kLanes<int32_t>;
  scores.min.fill(broadcast(std::numeric_limits<int32_t>::max()));
  for (int64_t first = 0; first < points; first += kPanelPoints) {
    std::array<std::array<Ints, 2>, Queries> accumulators;
#pragma GCC unroll 16
    for (auto& row : accumulators) row = {load(panel), load(panel + kStep)};
    panel += kPanelPoints;
    const int32_t* pair = queries;
    do {
      if constexpr (Queries == 1) {
        // One query waits for memory.
        for (int64_t i = 0; i < kPanelPoints; i += Prefetcher::kLineBytes / 4) prefetch_ahead_of(panel + i);
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < Queries; ++i) {
        const Ints factors = broadcast(pair[i]);
        accumulators[i][0] = AddProducts(factors, load(panel), accumulators[i][0]);
        accumulators[i][1] = AddProducts(factors, load(panel + kStep), accumulators[i][1]);
      }
      pair += kTileQueries;
      panel += kPanelPoints;
    } while (pair != queries + (pairs * kTileQueries));
#pragma GCC unroll 16
    for (int64_t i = 0; i < Queries; ++i) {
      store(&scores.all[i][first], accumulators[i][0]);
      store(&scores.all[i][first + kStep], accumulators[i][1]);
      scores.min[i] = lesser(scores.min[i], lesser(accumulators[i][0], accumulators[i][1]));
    }
  }
}

using ScoreBlock = decltype(&score_block<1, add_pair_products>);

template <int64_t Queries>
ScoreBlock choose_score_block(bool may_use_vnni) {
  if constexpr (std::is_same_v<ThisLevel, Avx512>) {
    if (may_use_vnni && has_vnni()) return score_block<Queries, add_pair_products_vnni>;
  }
  return score_block<Queries, add_pair_products>;
}

// A bit for each of 64 values that is at most the limit.
inline uint64_t at_most(const int32_t* values, int32_t limit) {
  uint64_t bits = 0;
  for (int64_t i = 0; i < 64; i += kLanes<int32_t>) {
    bits |= uint64_t{lanes_at_least(broadcast(limit), load(values + i))} << i;
  }
  return bits;
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
