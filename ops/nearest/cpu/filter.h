#pragma once

#include <span>

#include "ops/nearest/cpu/direct.h"
#include "ops/nearest/cpu/packer.h"
#include "ops/nearest/cpu/scores.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Scores every pair in integers, and measures only the points whose scores are under the query's bar.
class FilteredSearcher {
 public:
  FilteredSearcher(SearchPlan& plan, Scratch& scratch)
      : plan_(plan),
        features_(plan.params().features),
        pairs_(divide_up(features_, 2)),
        strip_points_(std::min(kMaxStripPoints, points_within(kStripBytes))),
        section_points_(points_within(kSectionBytes) / strip_points_ * strip_points_),
        x_(plan.params().x, plan.params().dtype, features_),
        y_(plan.params().y, plan.params().dtype, features_),
        packer_(features_, scratch),
        query_row_(take_padded_row(scratch, features_)),
        point_row_(take_padded_row(scratch, features_)),
        scores_(scratch.take<StripScores>(1)),
        queries_(scratch.take<Query>(plan.most_queries())),
        packed_queries_(scratch.take<int32_t>(plan.most_queries() * pairs_)),
        packed_points_(scratch.take<int32_t>(section_points_ * (1 + pairs_))),
        score_(can_fuse_pair_products() && plan.may_fuse_products() ? score_strip<add_pair_products_fused>
                                                                    : score_strip<add_pair_products>) {}

  // Queries that the filter cannot decide go to `direct`.
  void run(const Search& search, DirectSearcher& direct) {
    if (std::exchange(surveyed_, search.points.begin) != search.points.begin) {
      has_scale_ = packer_.survey(x_, search.queries_of_batch, y_, search.points);
      packed_ = -1;
    }
    if (has_scale_) filter(search);
    for (int64_t row = search.queries.begin; row < search.queries.end; ++row) {
      const Query* query = queries_ + (row - search.queries.begin);
      if (has_scale_ && is_decided(*query)) {
        plan_.answer(search, row, {plan_.needs_distances() ? measure_best(*query) : 0, query->best});
      } else {
        direct.add(search, row);
      }
    }
  }

 private:
  // A strip's points stay in the second-level cache. A section's stay packed for the next queries.
  static constexpr int64_t kStripBytes = 200 << 10;
  static constexpr int64_t kSectionBytes = 4 << 20;
  static constexpr int32_t kGivenUp = std::numeric_limits<int32_t>::min();  // A bar under every score.

  static_assert(SearchPlan::kTaskQueries % kStripQueries == 0 && kMaxStripPoints % kPanelPoints == 0);

  struct Query {
    int64_t row;
    Packer::Packed packed;
    int64_t patience;  // How many more points it may measure before the direct search would be quicker.
    int32_t bar;
    int64_t best = -1;
    double estimate = std::numeric_limits<double>::infinity();  // Of the best point's distance.
  };

  int64_t points_within(int64_t bytes) const {
    return std::max<int64_t>(bytes / (4 * (1 + pairs_) * kPanelPoints), 1) * kPanelPoints;
  }

  bool is_decided(const Query& query) const {
    return query.bar != kGivenUp && packer_.bound().beats_left_out(query.estimate, query.packed.length);
  }

  void filter(const Search& search) {
    pack_queries(search);
    for (int64_t begin = search.points.begin; begin < search.points.end; begin += section_points_) {
      const Range section{begin, std::min(search.points.end, begin + section_points_)};
      if (std::exchange(packed_, begin) != begin) pack_points(section);
      for (int64_t first = begin; first < section.end; first += strip_points_) {
        const int32_t* panels = packed_points_ + ((first - begin) * (1 + pairs_));
        filter_strips(search.queries.size(), panels, {first, std::min(section.end, first + strip_points_)});
      }
    }
  }

  void pack_queries(const Search& search) {
    const int64_t count = search.queries.size();
    std::fill_n(packed_queries_ + ((count - 1) / kStripQueries * kStripQueries * pairs_),
                kStripQueries * pairs_, 0);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = search.queries.begin + i;
      const int64_t lane = i % kStripQueries;
      const auto packed =
          packer_.pack(x_, row, -1, packed_queries_ + ((i - lane) * pairs_) + lane, kStripQueries);
      queries_[i] = {.row = row,
                     .packed = packed,
                     .patience = 32 + (search.points.size() / 8),
                     .bar = is_nan(packed.length) ? kGivenUp : IntegerBound::kLeftOut - 1};
    }
  }

  void pack_points(Range section) {
    for (int64_t first = 0; first < section.size(); first += kPanelPoints) {
      int32_t* panel = packed_points_ + (first * (1 + pairs_));
      const int64_t count = std::min(kPanelPoints, section.size() - first);
      if (count < kPanelPoints) std::fill_n(panel + kPanelPoints, pairs_ * kPanelPoints, 0);
      std::fill_n(panel, kPanelPoints, IntegerBound::kLeftOut);
      for (int64_t lane = 0; lane < count; ++lane) {
        const auto packed =
            packer_.pack(y_, section.begin + first + lane, 1, panel + kPanelPoints + lane, kPanelPoints);
        if (!is_nan(packed.length)) panel[lane] = packed.square / 2;
      }
    }
  }

  void filter_strips(int64_t queries, const int32_t* panels, Range points) {
    for (int64_t first = 0; first < queries; first += kStripQueries) {
      const std::span strip(queries_ + first, std::min(kStripQueries, queries - first));
      if (std::ranges::all_of(strip, [](const Query& query) { return query.bar == kGivenUp; })) continue;
      score_(packed_queries_ + (first * pairs_), panels, pairs_, points.size(), *scores_);
      for (size_t i = 0; i < strip.size(); ++i) {
        if (lanes_at_least(broadcast(strip[i].bar), scores_->least[i]) == 0) continue;
        settle(strip[i], scores_->all[i].data(), least_lane(scores_->least[i]), points);
      }
    }
  }

  // The least score goes first, since it lowers the bar for the rest.
  void settle(Query& query, const int32_t* scores, int32_t least, Range points) {
    x_.read(query.row, query_row_);
    const int64_t first = next_under(least, scores, 0, points.size());
    offer(query, points.begin + first);
    for (int64_t i = next_under(query.bar, scores, 0, points.size()); i < points.size();
         i = next_under(query.bar, scores, i + 1, points.size())) {
      if (i != first) offer(query, points.begin + i);
    }
  }

  // The first position from `start` on whose score is at most the bar, or else `count`.
  static int64_t next_under(int32_t bar, const int32_t* scores, int64_t start, int64_t count) {
    constexpr int64_t kStep = kLanes<int32_t>;
    uint32_t wanted = ~0U << (start % kStep);
    for (int64_t i = start - (start % kStep); i < count; i += kStep, wanted = ~0U) {
      const uint32_t under = lanes_at_least(broadcast(bar), load(scores + i)) & wanted;
      if (under != 0) return i + __builtin_ctz(under);
    }
    return count;
  }

  void offer(Query& query, int64_t point) {
    constexpr int64_t kCostOfExactDistances = 8;
    y_.read(point, point_row_);
    const double estimate = estimate_distance(query_row_, point_row_, padded_features(features_));
    bool wins = IntegerBound::is_surely_less(estimate, query.estimate);
    if (!wins && !IntegerBound::is_surely_less(query.estimate, estimate)) {
      Closest closest{exact_distance(query_row_, point_row_, features_), point};
      closest.offer(measure_best(query), query.best);
      wins = closest.row == point;
      query.patience -= kCostOfExactDistances;
    }
    if (wins) {
      query.best = point;
      query.estimate = estimate;
      query.bar = packer_.bound().bar(estimate, query.packed.square);
    }
    if (--query.patience < 0) query.bar = kGivenUp;
  }

  double measure_best(const Query& query) {
    x_.read(query.row, query_row_);
    y_.read(query.best, point_row_);
    return exact_distance(query_row_, point_row_, features_);
  }

  SearchPlan& plan_;
  int64_t features_, pairs_, strip_points_, section_points_;
  Cloud x_, y_;
  Packer packer_;
  double *query_row_, *point_row_;
  StripScores* scores_;
  Query* queries_;
  int32_t *packed_queries_, *packed_points_;
  decltype(&score_strip<add_pair_products>) score_;

  // The first point of the batch that the packer is set up for, and of the section that is packed.
  int64_t surveyed_ = -1, packed_ = -1;
  bool has_scale_ = false;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
