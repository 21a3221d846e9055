#pragma once

#include <backreel/random.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/harness/benchmark.h"

// Random numbers for the host. They come from the library's generator, so a seed fixes them everywhere.
namespace bench {

inline std::vector<double> draw_fractions(std::int64_t count) {
  return br::rand({count}, {.dtype = br::f64}).to_vector<double>();
}

inline Sizes draw_below(std::int64_t limit, std::int64_t count) {
  return br::randint(0, limit, {count}).to_vector<std::int64_t>();
}

// Both ends included.
inline std::int64_t draw_between(std::int64_t min, std::int64_t max) {
  return min + draw_below(max - min + 1, 1)[0];
}

inline double draw_log_uniform(double min, double max) {
  return min * std::pow(max / min, draw_fractions(1)[0]);
}

// 1, 1/2, 1/3 and so on.
inline std::vector<double> zipf_weights(std::int64_t count) {
  std::vector<double> weights;
  for (std::int64_t rank = 1; rank <= count; ++rank) weights.push_back(1 / static_cast<double>(rank));
  return weights;
}

// Positions in `weights`, each drawn as often as its weight says.
inline Sizes draw_weighted(std::vector<double> weights, std::int64_t count) {
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  Sizes positions;
  for (const double fraction : draw_fractions(count)) {
    positions.push_back(std::ranges::lower_bound(weights, fraction * weights.back()) - weights.begin());
  }
  return positions;
}

// Cuts the tokens at random into sequences, which may be empty.
inline Sizes draw_boundaries(std::int64_t tokens, std::int64_t sequences) {
  Sizes boundaries = draw_below(tokens + 1, sequences - 1);
  boundaries.insert(boundaries.end(), {0, tokens});
  std::ranges::sort(boundaries);
  return boundaries;
}

inline Sizes lengths_between(Sizes boundaries) {
  std::adjacent_difference(boundaries.begin(), boundaries.end(), boundaries.begin());
  boundaries.erase(boundaries.begin());
  return boundaries;
}

// The first and last of `length` positions and some drawn ones, in order and without repeats.
inline Sizes sample_positions(std::int64_t length, Sizes also = {}, std::int64_t drawn = 14) {
  Sizes positions = draw_below(length, drawn);
  also.insert(also.end(), {0, length - 1});
  positions.insert(positions.end(), also.begin(), also.end());
  std::ranges::sort(positions);
  positions.erase(std::ranges::unique(positions).begin(), positions.end());
  return positions;
}

}  // namespace bench
