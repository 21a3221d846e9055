#pragma once

#include "core/cpu/scratch.h"
#include "ops/nearest/cpu/best.h"
#include "ops/nearest/cpu/cloud.h"
#include "ops/nearest/cpu/shortlist.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Computes one query's exact distances from scattered points, a point to a lane.
class Refiner {
 public:
  Refiner(const NearestParams& params, Scratch& scratch)
      : params_(params),
        padded_(round_up(params.features, kSide)),
        x_(params.x, params.dtype, params.features),
        y_(params.y, params.dtype, params.features),
        query_(scratch.take<double>(padded_)),
        rows_(scratch.take<double>(kSide * padded_)) {
    // A term of 0 at the end changes no sum.
    std::fill_n(query_, padded_, 0.0);
    std::fill_n(rows_, kSide * padded_, 0.0);
  }

  void start(int64_t query) {
    query_row_ = query;
    x_.read(query, query_);
    if (params_.metric != MetricId::cosine) return;
    double sum = 0;
    for (int64_t f = 0; f < padded_; ++f) sum += query_[f] * query_[f];
    query_square_ = sum;
  }

  // Offers `best` the candidates that pass the threshold, and returns their number.
  [[gnu::noinline]] int64_t refine(std::span<const Candidate> candidates, int64_t first_point,
                                   int32_t threshold, BestNeighbours& best) {
    constexpr size_t kAhead = 8;
    int64_t count = 0;
    for (size_t i = 0, fetched = 1; i < candidates.size(); ++i) {
      for (; fetched < std::min(candidates.size(), i + kAhead); ++fetched) {
        if (candidates[fetched].score <= threshold) y_.prefetch(first_point + candidates[fetched].point);
      }
      if (candidates[i].score > threshold) continue;
      add(first_point + candidates[i].point, best);
      ++count;
    }
    finish(best);
    return count;
  }

  // Queues a point. finish() must follow.
  void add(int64_t point, BestNeighbours& best) {
    if (!params_.allows(query_row_, point)) return;
    y_.read(point, rows_ + (count_ * padded_));
    points_[count_++] = point;
    if (count_ == kSide) finish(best);
  }

  [[gnu::noinline]] void finish(BestNeighbours& best) {
    if (count_ == 0) return;
    const MetricId metric = params_.metric;
    const bool is_euclidean = metric == MetricId::euclidean;
    Doubles sums{};
    Doubles squares{};
    for (int64_t f = 0; f < padded_; f += kSide) {
      if (is_euclidean) {
        accumulate<Term::squared_difference>(f, sums);
        continue;
      }
      accumulate<Term::product>(f, sums);
      if (metric == MetricId::cosine) accumulate<Term::square>(f, squares);
    }
    for (int64_t i = 0; i < count_; ++i) {
      best.offer({is_euclidean ? sums[i] : distance_from_products(metric, sums[i], query_square_, squares[i]),
                  points_[i]});
    }
    count_ = 0;
  }

 private:
  static constexpr int64_t kSide = kLanes<double>;

  // Adds the terms of the next kSide features. Lanes from count_ on sum rows that were read before.
  template <Term Kind>
  [[gnu::always_inline]] void accumulate(int64_t feature, Doubles& sums) const {
    Square<double> terms;
    for (int64_t i = 0; i < kSide; ++i) {
      terms[i] = term<Kind>(load(query_ + feature), load(rows_ + (i * padded_) + feature));
    }
    transpose<double>(terms);
    for (const Doubles next : terms) sums += next;
  }

  const NearestParams& params_;
  int64_t padded_;
  PointCloud x_, y_;
  double *query_, *rows_;
  int64_t query_row_ = 0, count_ = 0;
  double query_square_ = 0;
  std::array<int64_t, kSide> points_{};
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
