#include "ops/reference/exhaustive_search.h"

#include <backreel/creation.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"

namespace backreel::reference {
namespace {

// A tile's distances stay in registers, and a task's queries in the cache while the points pass by.
constexpr int64_t kTileQueries = 4;
constexpr int64_t kPanelPoints = 8;
constexpr int64_t kTaskQueries = 64;

using Tile = std::array<std::array<double, kPanelPoints>, kTileQueries>;

// As [panel, feature, point], so that one feature of a panel's points is one vector.
std::vector<double> pack_panels(const Tensor& points) {
  const int64_t rows = points.size(0);
  const int64_t features = points.size(1);
  const auto* values = points.data<double>();
  std::vector<double> panels((rows + kPanelPoints - 1) / kPanelPoints * kPanelPoints * features);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t lane = row % kPanelPoints;
    for (int64_t feature = 0; feature < features; ++feature) {
      panels[((row - lane) * features) + (feature * kPanelPoints) + lane] =
          values[(row * features) + feature];
    }
  }
  return panels;
}

template <bool Fused>
Tile squared_distances(const std::array<const double*, kTileQueries>& queries, const double* panel,
                       int64_t features) {
  Tile accumulators{};
  for (int64_t feature = 0; feature < features; ++feature) {
#pragma GCC unroll 4
    for (int64_t query = 0; query < kTileQueries; ++query) {
      const double value = queries[query][feature];
#pragma omp simd
      for (int64_t lane = 0; lane < kPanelPoints; ++lane) {
        const double difference = value - panel[(feature * kPanelPoints) + lane];
        double& sum = accumulators[query][lane];
        sum = Fused ? std::fma(difference, difference, sum) : sum + (difference * difference);
      }
    }
  }
  return accumulators;
}

struct Search {
  const double *queries, *panels;
  int64_t features;
  double* minima;
  int64_t* indices;
  // Without an FMA instruction, std::fma is far slower.
  bool prefilters = detail::cpu::vector_level() != detail::cpu::VectorLevel::portable;

  // For the queries from `begin` to `end`, which share their candidates.
  void run(int64_t begin, int64_t end, Candidates candidates) const {
    std::fill(minima + begin, minima + end, std::numeric_limits<double>::quiet_NaN());
    std::fill(indices + begin, indices + end, candidates.begin);
    for (int64_t point = candidates.begin / kPanelPoints * kPanelPoints; point < candidates.end;
         point += kPanelPoints) {
      for (int64_t query = begin; query < end; query += kTileQueries) {
        std::array<const double*, kTileQueries> rows{};
        for (int64_t i = 0; i < kTileQueries; ++i) {
          rows[i] = queries + (std::min(query + i, end - 1) * features);
        }
        const double* panel = panels + (point * features);
        const int64_t count = std::min(kTileQueries, end - query);
        if (prefilters && are_all_further(squared_distances<true>(rows, panel, features), query, count)) {
          continue;
        }
        const Tile tile = squared_distances<false>(rows, panel, features);
        for (int64_t i = 0; i < count; ++i) keep_nearest(query + i, tile[i], point, candidates);
      }
    }
  }

  // The sum with FMA is faster. It differs from the unfused one by under an epsilon per feature, plus
  // underflow.
  bool are_all_further(const Tile& fused, int64_t first_query, int64_t count) const {
    using Limits = std::numeric_limits<double>;
    const double margin = 1 + (4 * static_cast<double>(features) * Limits::epsilon());
    int64_t further = 0;
    for (int64_t i = 0; i < count; ++i) {
      const double limit = (minima[first_query + i] * margin) + Limits::min();
      for (const double distance : fused[i]) further += distance > limit ? 1 : 0;
    }
    return further == count * kPanelPoints;
  }

  void keep_nearest(int64_t query, const Tile::value_type& distances, int64_t first_point,
                    Candidates candidates) const {
    for (int64_t point = first_point; const double distance : distances) {
      const bool is_nearer = !(distance >= minima[query]) && !std::isnan(distance);
      if (is_nearer && point >= candidates.begin && point < candidates.end) {
        minima[query] = distance;
        indices[query] = point;
      }
      ++point;
    }
  }
};

}  // namespace

Nearest exhaustive_search(const Tensor& queries, const Tensor& points,
                          std::span<const Candidates> candidates) {
  const std::vector<double> panels = pack_panels(points);
  std::vector<double> minima(candidates.size());
  std::vector<int64_t> indices(candidates.size());
  const Search search{queries.data<double>(), panels.data(), points.size(1), minima.data(), indices.data()};
  detail::cpu::parallel_for(std::ssize(candidates), kTaskQueries, [&](int64_t first, int64_t last) {
    for (int64_t begin = first, end = first; begin < last; begin = end) {
      while (end < last && candidates[end] == candidates[begin]) ++end;
      detail::cpu::vectorised([=] { search.run(begin, end, candidates[begin]); });
    }
  });
  return {.squared_distances = tensor(minima), .indices = tensor(indices)};
}

}  // namespace backreel::reference
