#include "ops/reference/exhaustive_search.h"

#include <backreel/creation.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <tuple>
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

// For each pair of a query and a point, starts from 0 and calls `add` on each feature in turn.
template <class Add>
Tile sum_features(const std::array<const double*, kTileQueries>& queries, const double* panel,
                  int64_t features, Add add) {
  Tile accumulators{};
  for (int64_t feature = 0; feature < features; ++feature) {
#pragma GCC unroll 4
    for (int64_t query = 0; query < kTileQueries; ++query) {
      const double value = queries[query][feature];
#pragma omp simd
      for (int64_t lane = 0; lane < kPanelPoints; ++lane) {
        double& sum = accumulators[query][lane];
        sum = add(sum, value, panel[(feature * kPanelPoints) + lane]);
      }
    }
  }
  return accumulators;
}

constexpr auto add_square = [](double sum, double x, double y) { return sum + ((x - y) * (x - y)); };
constexpr auto add_square_fused = [](double sum, double x, double y) { return std::fma(x - y, x - y, sum); };
constexpr auto add_product = [](double sum, double x, double y) { return sum + (x * y); };

std::vector<double> norms_of(const Tensor& points) {
  const int64_t features = points.size(1);
  const auto* values = points.data<double>();
  std::vector<double> norms(points.size(0));
  for (int64_t row = 0; row < std::ssize(norms); ++row) {
    double sum = 0;
    for (int64_t at = row * features; at < (row + 1) * features; ++at) sum += values[at] * values[at];
    norms[row] = std::sqrt(sum);
  }
  return norms;
}

// The default is an empty place, which sorts last.
struct Found {
  double distance = std::numeric_limits<double>::quiet_NaN();
  int64_t row = -1;

  auto key() const {
    const bool is_nan = std::isnan(distance);
    return std::tuple(row < 0, is_nan, is_nan ? 0 : distance, row);
  }
  bool operator<(const Found& other) const { return key() < other.key(); }
};

// Out of line, since few points get this far.
[[gnu::noinline]] void replace_worst(std::span<Found> heap, Found found) {
  if (!(found < heap.front())) return;
  std::ranges::pop_heap(heap, std::less());
  heap.back() = found;
  std::ranges::push_heap(heap, std::less());
}

struct Search {
  const double *queries, *panels;
  const double *query_norms, *point_norms;  // Only for the cosine.
  int64_t features, k;
  Metric metric;
  bool exclude_self;
  Found* heaps;  // For each query, the best k so far, with the worst of them first.
  // Without an FMA instruction, std::fma is far slower.
  bool prefilters =
      metric == Metric::euclidean && detail::cpu::vector_level() != detail::cpu::VectorLevel::portable;

  // For the queries from `begin` to `end`, which share their candidates.
  void run(int64_t begin, int64_t end, Candidates candidates) const {
    for (int64_t point = candidates.begin / kPanelPoints * kPanelPoints; point < candidates.end;
         point += kPanelPoints) {
      for (int64_t query = begin; query < end; query += kTileQueries) {
        std::array<const double*, kTileQueries> rows{};
        for (int64_t i = 0; i < kTileQueries; ++i) {
          rows[i] = queries + (std::min(query + i, end - 1) * features);
        }
        const double* panel = panels + (point * features);
        const int64_t count = std::min(kTileQueries, end - query);
        if (prefilters &&
            are_all_further(sum_features(rows, panel, features, add_square_fused), query, count)) {
          continue;
        }
        const Tile tile = metric == Metric::euclidean ? sum_features(rows, panel, features, add_square)
                                                      : sum_features(rows, panel, features, add_product);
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
      const double limit = (heaps[(first_query + i) * k].distance * margin) + Limits::min();
      for (const double distance : fused[i]) further += distance > limit ? 1 : 0;
    }
    return further == count * kPanelPoints;
  }

  double distance_from(double sum, int64_t query, int64_t point) const {
    if (metric == Metric::euclidean) return sum;
    if (metric == Metric::inner_product) return 0 - sum;
    if (query_norms[query] == 0 || point_norms[point] == 0) return 1;
    return 1 - (sum / (query_norms[query] * point_norms[point]));
  }

  void keep_nearest(int64_t query, const Tile::value_type& sums, int64_t first_point,
                    Candidates candidates) const {
    const std::span<Found> heap(heaps + (query * k), k);
    for (int64_t point = std::max(first_point, candidates.begin);
         point < std::min(first_point + kPanelPoints, candidates.end); ++point) {
      const double distance = distance_from(sums[point - first_point], query, point);
      // Points come in order, so this one loses a tie.
      if (distance >= heap.front().distance || (exclude_self && point == query)) continue;
      replace_worst(heap, {distance, point});
    }
  }
};

}  // namespace

Knn exhaustive_search(const Tensor& queries, const Tensor& points, std::span<const Candidates> candidates,
                      int64_t k, Metric metric, bool exclude_self) {
  const int64_t rows = queries.size(0);
  Knn result{.distances = empty({rows, k}, {.dtype = f64}), .indices = empty({rows, k}, {.dtype = i64})};
  if (k == 0) return result;
  const std::vector<double> panels = pack_panels(points);
  const std::vector<double> query_norms =
      metric == Metric::cosine ? norms_of(queries) : std::vector<double>();
  const std::vector<double> point_norms = metric == Metric::cosine ? norms_of(points) : std::vector<double>();
  std::vector<Found> heaps(rows * k);
  const Search search{.queries = queries.data<double>(),
                      .panels = panels.data(),
                      .query_norms = query_norms.data(),
                      .point_norms = point_norms.data(),
                      .features = points.size(1),
                      .k = k,
                      .metric = metric,
                      .exclude_self = exclude_self,
                      .heaps = heaps.data()};
  detail::cpu::parallel_for(rows, kTaskQueries, [&](int64_t first, int64_t last) {
    for (int64_t begin = first, end = first; begin < last; begin = end) {
      while (end < last && candidates[end] == candidates[begin]) ++end;
      detail::cpu::vectorised([=] { search.run(begin, end, candidates[begin]); });
    }
    for (int64_t query = first; query < last; ++query) {
      std::sort_heap(search.heaps + (query * k), search.heaps + ((query + 1) * k));
    }
  });

  auto* distances = result.distances.data<double>();
  auto* indices = result.indices.data<int64_t>();
  for (const Found& found : heaps) {
    // Processors differ in the bits that they give a NaN.
    const double distance = std::isnan(found.distance) ? Found().distance : found.distance;
    *distances++ = found.row < 0 ? std::numeric_limits<double>::infinity() : distance;
    *indices++ = found.row;
  }
  return result;
}

}  // namespace backreel::reference
