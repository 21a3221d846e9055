#pragma once

#include <limits>

#include "core/cpu/simd/vectors.h"

// The filter's inner loop. A score is half a packed point's squared length, less its product with the packed
// query. It is exact, and orders a query's packed points by distance.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

constexpr int64_t kStripQueries = kRegisters == 32 ? 12 : 6;
constexpr int64_t kPanelPoints = 2 * kLanes<int32_t>;
constexpr int64_t kMaxStripPoints = 512;

struct StripScores {
  std::array<std::array<int32_t, kMaxStripPoints>, kStripQueries> all;
  std::array<Ints, kStripQueries> least;  // Lane by lane.
};

// `queries` is [pairs, kStripQueries], negated. Each panel is [1 + pairs, kPanelPoints], and starts with the
// halves of the squared lengths.
template <Ints (*AddProducts)(Ints, Ints, Ints)>
[[gnu::noinline]] void score_strip(const int32_t* queries, const int32_t* panel, int64_t pairs,
                                   int64_t points, StripScores& scores) {
  constexpr int64_t kStep = kLanes<int32_t>;
  scores.least.fill(broadcast(std::numeric_limits<int32_t>::max()));
  for (int64_t first = 0; first < points; first += kPanelPoints) {
    std::array<std::array<Ints, 2>, kStripQueries> tile;
#pragma GCC unroll 16
    for (auto& row : tile) row = {load(panel), load(panel + kStep)};
    panel += kPanelPoints;
    const int32_t* pair = queries;
    do {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kStripQueries; ++i) {
        const Ints factors = broadcast(pair[i]);
        tile[i][0] = AddProducts(factors, load(panel), tile[i][0]);
        tile[i][1] = AddProducts(factors, load(panel + kStep), tile[i][1]);
      }
      pair += kStripQueries;
      panel += kPanelPoints;
    } while (pair != queries + (pairs * kStripQueries));
#pragma GCC unroll 16
    for (int64_t i = 0; i < kStripQueries; ++i) {
      store(&scores.all[i][first], tile[i][0]);
      store(&scores.all[i][first + kStep], tile[i][1]);
      scores.least[i] = lesser(scores.least[i], lesser(tile[i][0], tile[i][1]));
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
