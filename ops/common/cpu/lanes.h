#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

// Reductions that vectorise. The number of lanes is fixed, so the order is the same at every vector level.
namespace backreel::detail::cpu {

constexpr int64_t kReductionLanes = 16;

template <class State, class Merge>
State merge_lanes(std::array<State, kReductionLanes>& lanes, const Merge& merge) {
  for (int64_t lane = 0; lane < 8; ++lane) lanes[lane] = merge(lanes[lane], lanes[lane + 8]);
  for (int64_t lane = 0; lane < 4; ++lane) lanes[lane] = merge(lanes[lane], lanes[lane + 4]);
  return merge(merge(lanes[0], lanes[2]), merge(lanes[1], lanes[3]));
}

// For a cheap term. Every lane starts from `first`.
template <class State, class Term, class Merge>
State fold_in_lanes(int64_t count, State first, const Term& term, const Merge& merge) {
  State result = first;
  int64_t i = 0;
  if (count >= kReductionLanes) {
    std::array<State, kReductionLanes> lanes;
    lanes.fill(first);
    for (; i + kReductionLanes <= count; i += kReductionLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kReductionLanes; ++lane) lanes[lane] = merge(lanes[lane], term(i + lane));
    }
    result = merge_lanes(lanes, merge);
  }
  for (; i < count; ++i) result = merge(result, term(i));
  return result;
}

// For any term. A loop that only stores the terms is one that compilers are sure to vectorise. Terms in f64
// skip it: they are either cheap, or call the C library and stay scalar.
template <class Total, class Term>
Total sum_in_lanes(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 512;
  const auto add = [](Total a, Total b) { return a + b; };
  Total total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = std::min(kBlock, count - first);
    if constexpr (std::is_same_v<decltype(term(0)), double>) {
      total += fold_in_lanes(length, Total{0}, [&](int64_t i) -> Total { return term(first + i); }, add);
    } else {
      std::array<decltype(term(0)), kBlock> terms;
      for (int64_t i = 0; i < length; ++i) terms[i] = term(first + i);
      total += fold_in_lanes(length, Total{0}, [&](int64_t i) -> Total { return terms[i]; }, add);
    }
  }
  return total;
}

}  // namespace backreel::detail::cpu
