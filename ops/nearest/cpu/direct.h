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
    std::fill_n(closest_.begin(), count_, Neighbour{});
    for (int64_t first = search.points.begin; first < search.points.end; first += kPoints) {
      const Range points{first, std::min(search.points.end, first + kPoints)};
      int64_t done = 0;
      do {
        const Range features{done, std::min(features_, done + kFeatures)};
        if (first == search.points.begin || features_ > kFeatures) read_queries(features);
        read_points(points, features);
        for (int64_t i = 0; i < count_; ++i) accumulate(i, points, features);
        done = features.end;
      } while (done < features_);
    }
    for (int64_t i = 0; i < count_; ++i) plan_.answer(search, queued_[i], closest_[i]);
    count_ = 0;
  }

 private:
  static constexpr int64_t kQueries = SearchPlan::kTaskQueries;
  static constexpr int64_t kVectors = 8;
  static constexpr int64_t kPoints = kVectors * kLanes<double>;
  static constexpr int64_t kFeatures = 256;

  void read_queries(Range features) {
    for (int64_t i = 0; i < count_; ++i) {
      x_.read({queued_[i], queued_[i] + 1}, features, queries_ + (i * features.size()));
    }
  }

  // Lanes with no point get NaN, which never wins.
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

  void accumulate(int64_t query, Range points, Range features) {
    double* saved = accumulators_ + (query * kPoints);
    std::array<Doubles, kVectors> accumulators{};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kVectors; ++i) {
      accumulators[i] = features.begin > 0 ? load(saved + (i * kLanes<double>)) : Doubles{};
    }
    const double* coordinates = queries_ + (query * features.size());
    for (int64_t f = 0; f < features.size(); ++f) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < kVectors; ++i) {
        const Doubles difference = coordinates[f] - load(transposed_ + (f * kPoints) + (i * kLanes<double>));
        accumulators[i] += difference * difference;
      }
    }
    Doubles min = broadcast(std::numeric_limits<double>::infinity());
#pragma GCC unroll 8
    for (int64_t i = 0; i < kVectors; ++i) {
      store(saved + (i * kLanes<double>), accumulators[i]);
      min = lesser(accumulators[i], min);
    }
    // Points come in order, so only a shorter distance can win, or anything against NaN.
    Neighbour& closest = closest_[query];
    const double shortest = min_lane(min);
    if (features.end < features_ || shortest >= closest.distance) return;
    for (int64_t i = 0; i < points.size(); ++i) {
      if (saved[i] > shortest) continue;
      closest.offer(saved[i], points.begin + i);
    }
  }

  SearchPlan& plan_;
  int64_t features_;
  PointCloud x_, y_;
  double *queries_, *rows_, *transposed_, *accumulators_;
  std::array<int64_t, kQueries> queued_{};
  std::array<Neighbour, kQueries> closest_;
  int64_t count_ = 0;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
