#pragma once

#include <span>

#include "ops/nearest/cpu/direct.h"
#include "ops/nearest/cpu/packer.h"
#include "ops/nearest/cpu/scores.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Scores every pair in integers, and refines in f64 only the points whose scores pass the query's threshold.
class FilteredSearcher {
 public:
  FilteredSearcher(SearchPlan& plan, Scratch& scratch)
      : plan_(plan),
        features_(plan.params().features),
        pairs_(divide_up(features_, 2)),
        block_points_(std::min(kMaxBlockPoints, points_within(kBlockBytes))),
        chunk_points_(points_within(kChunkBytes) / block_points_ * block_points_),
        x_(plan.params().x, plan.params().dtype, features_),
        y_(plan.params().y, plan.params().dtype, features_),
        packer_(features_, scratch),
        query_row_(take_padded_row(scratch, features_)),
        point_row_(take_padded_row(scratch, features_)),
        scores_(scratch.take<BlockScores>(1)),
        queries_(scratch.take<Query>(plan.max_queries())),
        packed_queries_(scratch.take<int32_t>(plan.max_queries() * pairs_)),
        packed_points_(scratch.take<int32_t>(chunk_points_ * (1 + pairs_))),
        score_(has_vnni() && plan.may_use_vnni() ? score_block<add_pair_products_vnni>
                                                 : score_block<add_pair_products>) {}

  // Queries that the filter cannot decide fall back to `direct`.
  void run(const Search& search, DirectSearcher& direct) {
    if (std::exchange(preprocessed_, search.points.begin) != search.points.begin) {
      has_scale_ = packer_.preprocess(x_, search.queries_of_batch, y_, search.points);
      packed_ = -1;
    }
    if (has_scale_) filter(search);
    for (int64_t row = search.queries.begin; row < search.queries.end; ++row) {
      const Query* query = queries_ + (row - search.queries.begin);
      if (has_scale_ && is_decided(*query)) {
        const Neighbour best{plan_.needs_distances() ? best_distance(*query) : 0, query->best};
        plan_.answer(search, row, {&best, 1});
      } else {
        direct.add(search, row);
      }
    }
  }

 private:
  // A block of points stays in L2. A chunk of blocks stays packed for the next queries.
  static constexpr int64_t kBlockBytes = 200 << 10;
  static constexpr int64_t kChunkBytes = 4 << 20;
  static constexpr int32_t kFallback = std::numeric_limits<int32_t>::min();  // A threshold below every score.

  static_assert(SearchPlan::kTaskQueries % kTileQueries == 0 && kMaxBlockPoints % kPanelPoints == 0);

  struct Query {
    int64_t row;
    Packer::Packed packed;
    int64_t budget;  // How many more points it may refine before the fallback would be faster.
    int32_t threshold;
    int64_t best = -1;
    double estimate = std::numeric_limits<double>::infinity();  // Of the best point's distance.
  };

  int64_t points_within(int64_t bytes) const {
    return std::max<int64_t>(bytes / (4 * (1 + pairs_) * kPanelPoints), 1) * kPanelPoints;
  }

  bool is_decided(const Query& query) const {
    return query.threshold != kFallback &&
           packer_.bound().rules_out_excluded(query.estimate, query.packed.length);
  }

  void filter(const Search& search) {
    pack_queries(search);
    for (int64_t begin = search.points.begin; begin < search.points.end; begin += chunk_points_) {
      const Range chunk{begin, std::min(search.points.end, begin + chunk_points_)};
      if (std::exchange(packed_, begin) != begin) pack_points(chunk);
      for (int64_t first = begin; first < chunk.end; first += block_points_) {
        const int32_t* panels = packed_points_ + ((first - begin) * (1 + pairs_));
        filter_block(search.queries.size(), panels, {first, std::min(chunk.end, first + block_points_)});
      }
    }
  }

  void pack_queries(const Search& search) {
    const int64_t count = search.queries.size();
    std::fill_n(packed_queries_ + ((count - 1) / kTileQueries * kTileQueries * pairs_), kTileQueries * pairs_,
                0);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = search.queries.begin + i;
      const int64_t lane = i % kTileQueries;
      const auto packed =
          packer_.pack(x_, row, -1, packed_queries_ + ((i - lane) * pairs_) + lane, kTileQueries);
      queries_[i] = {.row = row,
                     .packed = packed,
                     .budget = 32 + (search.points.size() / 8),
                     .threshold = is_nan(packed.length) ? kFallback : IntegerBound::kExcluded - 1};
    }
  }

  void pack_points(Range chunk) {
    for (int64_t first = 0; first < chunk.size(); first += kPanelPoints) {
      int32_t* panel = packed_points_ + (first * (1 + pairs_));
      const int64_t count = std::min(kPanelPoints, chunk.size() - first);
      if (count < kPanelPoints) std::fill_n(panel + kPanelPoints, pairs_ * kPanelPoints, 0);
      std::fill_n(panel, kPanelPoints, IntegerBound::kExcluded);
      for (int64_t lane = 0; lane < count; ++lane) {
        const auto packed =
            packer_.pack(y_, chunk.begin + first + lane, 1, panel + kPanelPoints + lane, kPanelPoints);
        if (!is_nan(packed.length)) panel[lane] = packed.square / 2;
      }
    }
  }

  void filter_block(int64_t queries, const int32_t* panels, Range points) {
    for (int64_t first = 0; first < queries; first += kTileQueries) {
      const std::span tile(queries_ + first, std::min(kTileQueries, queries - first));
      if (std::ranges::all_of(tile, [](const Query& q) { return q.threshold == kFallback; })) continue;
      score_(packed_queries_ + (first * pairs_), panels, pairs_, points.size(), *scores_);
      for (size_t i = 0; i < tile.size(); ++i) {
        if (lanes_at_least(broadcast(tile[i].threshold), scores_->min[i]) == 0) continue;
        refine(tile[i], scores_->all[i].data(), min_lane(scores_->min[i]), points);
      }
    }
  }

  // The lowest score goes first, since it tightens the threshold for the rest.
  void refine(Query& query, const int32_t* scores, int32_t min, Range points) {
    x_.read(query.row, query_row_);
    const int64_t first = next_passing(min, scores, 0, points.size());
    refine_point(query, points.begin + first);
    for (int64_t i = next_passing(query.threshold, scores, 0, points.size()); i < points.size();
         i = next_passing(query.threshold, scores, i + 1, points.size())) {
      if (i != first) refine_point(query, points.begin + i);
    }
  }

  // The first position from `start` on whose score is at most the threshold, or else `count`.
  static int64_t next_passing(int32_t threshold, const int32_t* scores, int64_t start, int64_t count) {
    constexpr int64_t kStep = kLanes<int32_t>;
    uint32_t wanted = ~0U << (start % kStep);
    for (int64_t i = start - (start % kStep); i < count; i += kStep, wanted = ~0U) {
      const uint32_t under = lanes_at_least(broadcast(threshold), load(scores + i)) & wanted;
      if (under != 0) return i + __builtin_ctz(under);
    }
    return count;
  }

  void refine_point(Query& query, int64_t point) {
    constexpr int64_t kCostOfExactDistances = 8;
    y_.read(point, point_row_);
    const double estimate = estimate_distance(query_row_, point_row_, padded_features(features_));
    bool wins = IntegerBound::is_surely_less(estimate, query.estimate);
    if (!wins && !IntegerBound::is_surely_less(query.estimate, estimate)) {
      Neighbour closest{exact_distance(query_row_, point_row_, features_), point};
      closest.offer(best_distance(query), query.best);
      wins = closest.row == point;
      query.budget -= kCostOfExactDistances;
    }
    if (wins) {
      query.best = point;
      query.estimate = estimate;
      query.threshold = packer_.bound().threshold(estimate, query.packed.square);
    }
    if (--query.budget < 0) query.threshold = kFallback;
  }

  double best_distance(const Query& query) {
    x_.read(query.row, query_row_);
    y_.read(query.best, point_row_);
    return exact_distance(query_row_, point_row_, features_);
  }

  SearchPlan& plan_;
  int64_t features_, pairs_, block_points_, chunk_points_;
  PointCloud x_, y_;
  Packer packer_;
  double *query_row_, *point_row_;
  BlockScores* scores_;
  Query* queries_;
  int32_t *packed_queries_, *packed_points_;
  decltype(&score_block<add_pair_products>) score_;

  // The first points of the batch that is preprocessed and of the chunk that is packed.
  int64_t preprocessed_ = -1, packed_ = -1;
  bool has_scale_ = false;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
