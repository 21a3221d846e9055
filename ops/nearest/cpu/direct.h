#pragma once

#include <limits>

#include "core/cpu/scratch.h"
#include "ops/nearest/cpu/cloud.h"
#include "ops/nearest/cpu/plan.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Computes every distance exactly: the filter's fallback. Each is summed in feature order, so the SIMD lanes
// run across points.
class DirectSearcher {
 public:
  DirectSearcher(SearchPlan& plan, Scratch& scratch)
      : plan_(plan),
        features_(plan.params().features),
        metric_(plan.params().metric),
        x_(plan.params().x, plan.params().dtype, features_),
        y_(plan.params().y, plan.params().dtype, features_),
        queries_(scratch.take<double>(kQueries * kFeatures)),
        rows_(scratch.take<double>((kLanes<double> * kFeatures) + kLanes<double>)),
        transposed_(scratch.take<double>(kFeatures * kPoints)),
        accumulators_(scratch.take<double>(kQueries * kPoints)) {}

  // Queues one of the search's queries. finish() must follow before the next search.
  void add(const Search& search, int64_t query) {
    queued_[count_++] = query;
    if (count_ == kQueries) finish(search);
  }

  void finish(const Search& search) {
    if (count_ == 0) return;
    for (int64_t i = 0; i < count_; ++i) {
      best_[i].reset(plan_.params().k);
      if (metric_ == MetricId::cosine) query_squares_[i] = square_of_query(queued_[i]);
    }
    for (int64_t first = search.points.begin; first < search.points.end; first += kPoints) {
      const Range points{first, std::min(search.points.end, first + kPoints)};
      int64_t done = 0;
      do {
        const Range features{done, std::min(features_, done + kFeatures)};
        if (first == search.points.begin || features_ > kFeatures) read_queries(features);
        read_points(points, features);
        if (metric_ == MetricId::cosine) {
          accumulate<Term::square>(point_squares_.data(), queries_, features);
        }
        for (int64_t i = 0; i < count_; ++i) compare(i, points, features);
        done = features.end;
      } while (done < features_);
    }
    for (int64_t i = 0; i < count_; ++i) plan_.answer(search, queued_[i], best_[i].sorted());
    count_ = 0;
  }

 private:
  static constexpr int64_t kQueries = SearchPlan::kTaskQueries;
  static constexpr int64_t kVectors = 8;
  static constexpr int64_t kPoints = kVectors * kLanes<double>;
  static constexpr int64_t kFeatures = 256;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  double square_of_query(int64_t query) {
    double sum = 0;
    for (int64_t done = 0; done < features_; done += kFeatures) {
      const Range features{done, std::min(features_, done + kFeatures)};
      x_.read({query, query + 1}, features, rows_);
      for (int64_t f = 0; f < features.size(); ++f) sum += rows_[f] * rows_[f];
    }
    return sum;
  }

  void read_queries(Range features) {
    for (int64_t i = 0; i < count_; ++i) {
      x_.read({queued_[i], queued_[i] + 1}, features, queries_ + (i * features.size()));
    }
  }

  // Lanes with no point get NaN, and are never offered.
  void read_points(Range points, Range features) {
    constexpr int64_t kSide = kLanes<double>;
    const int64_t width = features.size();
    for (int64_t lane = 0; lane < kPoints; lane += kSide) {
      const Range rows{points.clamp(points.begin + lane), points.clamp(points.begin + lane + kSide)};
      y_.read(rows, features, rows_);
      std::fill(rows_ + (rows.size() * width), rows_ + (kSide * (width + 1)),
                std::numeric_limits<double>::quiet_NaN());
      for (int64_t f = 0; f < width; f += kSide) {
        Square<double> square;
        for (int64_t i = 0; i < kSide; ++i) square[i] = load(rows_ + (i * width) + f);
        transpose<double>(square);
        for (int64_t i = 0; i < kSide; ++i) store(transposed_ + ((f + i) * kPoints) + lane, square[i]);
      }
    }
  }

  // Returns the least sum of each lane.
  template <Term Kind>
  Doubles accumulate(double* sums, const double* query, Range features) const {
    std::array<Doubles, kVectors> accumulators{};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kVectors; ++i) {
      accumulators[i] = features.begin > 0 ? load(sums + (i * kLanes<double>)) : Doubles{};
    }
    for (int64_t f = 0; f < features.size(); ++f) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < kVectors; ++i) {
        const Doubles y = load(transposed_ + (f * kPoints) + (i * kLanes<double>));
        accumulators[i] += term<Kind>(broadcast(query[f]), y);
      }
    }
    Doubles min = broadcast(kInfinity);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kVectors; ++i) {
      store(sums + (i * kLanes<double>), accumulators[i]);
      min = lesser(accumulators[i], min);
    }
    return min;
  }

  // From products. Returns the least of each lane.
  Doubles to_distances(double* sums, double query_square) const {
    const MetricId metric = metric_;
    for (int64_t i = 0; i < kPoints; ++i) {
      sums[i] = distance_from_products(metric, sums[i], query_square, point_squares_[i]);
    }
    Doubles min = broadcast(kInfinity);
    for (int64_t i = 0; i < kPoints; i += kLanes<double>) min = lesser(load(sums + i), min);
    return min;
  }

  void compare(int64_t query, Range points, Range features) {
    double* sums = accumulators_ + (query * kPoints);
    const double* coordinates = queries_ + (query * features.size());
    const bool is_euclidean = metric_ == MetricId::euclidean;
    Doubles min = is_euclidean ? accumulate<Term::squared_difference>(sums, coordinates, features)
                               : accumulate<Term::product>(sums, coordinates, features);
    if (features.end < features_) return;
    if (!is_euclidean) min = to_distances(sums, query_squares_[query]);
    // Points come in order, so only a shorter distance can win, or anything against NaN.
    BestNeighbours& best = best_[query];
    const double shortest = min_lane(min);
    if (shortest >= best.limit().distance) return;
    const double limit = plan_.params().needed() == 1 ? shortest : best.limit().distance;
    for (int64_t i = 0; i < points.size(); ++i) {
      if (sums[i] > limit) continue;
      if (plan_.params().allows(queued_[query], points.begin + i)) best.offer({sums[i], points.begin + i});
    }
  }

  SearchPlan& plan_;
  int64_t features_;
  MetricId metric_;
  PointCloud x_, y_;
  double *queries_, *rows_, *transposed_, *accumulators_;
  std::array<int64_t, kQueries> queued_{};
  std::array<double, kQueries> query_squares_{};
  std::array<double, kPoints> point_squares_{};
  std::array<BestNeighbours, kQueries> best_;
  int64_t count_ = 0;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
