#pragma once

#include <span>
#include <vector>

#include "ops/nearest/cpu/direct.h"
#include "ops/nearest/cpu/packer.h"
#include "ops/nearest/cpu/refiner.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// A block of points stays in L2. A chunk of blocks is packed at once, and stays so for the next queries.
struct Blocking {
  int64_t block, chunk;

  explicit Blocking(int64_t features)
      : block(std::min(kMaxBlockPoints, points_within(200 << 10, features))),
        chunk(points_within(4 << 20, features) / block * block) {}

  static int64_t points_within(int64_t bytes, int64_t features) {
    return std::max<int64_t>(bytes / (4 * (words_per_point(features) + 1) * kPanelPoints), 1) * kPanelPoints;
  }
};

// Scores every pair in integers, and refines in f64 only the points whose scores pass the query's threshold.
class FilteredSearcher {
 public:
  [[gnu::cold]] FilteredSearcher(SearchPlan& plan, Scratch& scratch)
      : plan_(plan),
        features_(plan.params().features),
        pairs_(divide_up(features_, 2)),
        needed_(plan.needed()),
        blocking_(features_),
        x_(plan.params().x, plan.params().dtype, features_),
        y_(plan.params().y, plan.params().dtype, features_),
        packer_(plan.params().metric, features_, scratch),
        refiner_(plan.params(), scratch),
        scores_(scratch.take<BlockScores>(1)),
        found_(scratch.take<Candidate>(kMaxBlockPoints)),
        packed_queries_(scratch.take<int32_t>(round_up(plan.max_queries(), kTileQueries) * pairs_)),
        chunk_{scratch.take<int32_t>(blocking_.chunk * words_per_point(features_)),
               scratch.take<int32_t>(blocking_.chunk + kPointGroup)},
        queries_(plan.max_queries()),
        candidates_(plan.max_queries() * Shortlist::usual_capacity(needed_)),
        score_tile_(choose_score_block<kTileQueries>(plan.may_use_vnni())),
        score_one_(choose_score_block<1>(false)) {
    const auto* bytes = reinterpret_cast<const char*>(plan.prepared());
    if (bytes == nullptr) return;
    const PreparedLayout layout(plan.params().batch_y.rows, features_);
    packer_.adopt(plan.prepared()->bound, bytes + layout.centre);
    prepared_ = {reinterpret_cast<const int32_t*>(bytes + layout.panels),
                 reinterpret_cast<const int32_t*>(bytes + layout.copies)};
  }

  // Queries that the filter cannot decide fall back to `direct`.
  void run(const Search& search, DirectSearcher& direct) {
    points_ = search.points;
    if (prepared_.panels == nullptr && std::exchange(preprocessed_, points_.begin) != points_.begin) {
      packer_.preprocess(x_, search.queries_of_batch, y_, points_);
      packed_ = -1;
    }
    const std::span queries(queries_.data(), search.queries.size());
    pack_queries(search.queries);
    for (int64_t begin = points_.begin; begin < points_.end && any_is_filtered(queries);
         begin += blocking_.chunk) {
      const Range chunk{begin, std::min(points_.end, begin + blocking_.chunk)};
      const PackedPoints<const int32_t> packed = pack(chunk);
      for (int64_t first = begin; first < chunk.end; first += blocking_.block) {
        filter_block(queries, packed.from(first - begin, features_),
                     {first, std::min(chunk.end, first + blocking_.block)});
      }
    }
    for (Query& query : queries) {
      if (decide(query)) {
        plan_.answer(search, query.row, query.best.sorted());
      } else {
        direct.add(search, query.row);
      }
    }
  }

 private:
  using Kind = Packer::QueryKind;
  using BlockBits = std::array<uint64_t, kMaxBlockPoints / kPointGroup>;

  static_assert(kMaxBlockPoints % kPointGroup == 0 && kPointGroup % kPanelPoints == 0);

  struct Query {
    Kind kind = Kind::unbounded;
    Shortlist list;
    int64_t row = 0;
    int64_t refined = 0;
    BestNeighbours best;
  };

  static bool any_is_filtered(std::span<const Query> queries) {
    return std::ranges::find(queries, Kind::bounded, &Query::kind) != queries.end();
  }

  void pack_queries(Range rows) {
    const int64_t capacity = Shortlist::usual_capacity(needed_);
    std::fill_n(packed_queries_, round_up(rows.size(), kTileQueries) * pairs_, 0);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t lane = i % kTileQueries;
      Query& query = queries_[i];
      QueryTerms terms;
      query.row = rows.begin + i;
      query.kind = packer_.pack_query(x_, query.row, packed_queries_ + ((i - lane) * pairs_) + lane, terms);
      query.list.reset(packer_.bound(), terms, needed_, std::span(&candidates_[i * capacity], capacity));
      query.refined = 0;
      query.best.reset(plan_.params().k);
    }
  }

  PackedPoints<const int32_t> pack(Range chunk) {
    if (prepared_.panels != nullptr) return prepared_.from(chunk.begin, features_);
    if (std::exchange(packed_, chunk.begin) != chunk.begin) packer_.pack_points(y_, chunk, chunk_);
    return {chunk_.panels, chunk_.copies};
  }

  void filter_block(std::span<Query> queries, PackedPoints<const int32_t> packed, Range points) {
    if (!find_eligible(packed.copies, points.size())) return;
    for (int64_t first = 0; first < std::ssize(queries);) {
      // Two queries are scored sooner one by one than as a tile.
      const int64_t left = std::ssize(queries) - first;
      const std::span tile = queries.subspan(first, left <= 2 ? 1 : std::min(kTileQueries, left));
      const int32_t* pairs =
          packed_queries_ + (first / kTileQueries * kTileQueries * pairs_) + (first % kTileQueries);
      first += std::ssize(tile);
      if (!any_is_filtered(tile)) continue;
      (tile.size() == 1 ? score_one_ : score_tile_)(pairs, packed.panels, pairs_, points.size(), *scores_);
      for (size_t i = 0; i < tile.size(); ++i) {
        Query& query = tile[i];
        if (lanes_at_least(broadcast(query.list.threshold()), scores_->min[i]) == 0) continue;
        if (query.kind != Kind::bounded) continue;
        preview(query.list, scores_->all[i].data(), min_lane(scores_->min[i]), points.size());
        collect(query, scores_->all[i].data(), points);
      }
    }
  }

  // Lowers the threshold before a block's candidates are collected, which spares collecting most of them.
  void preview(Shortlist& list, const int32_t* scores, int32_t least, int64_t points) const {
    if (needed_ == 1) return list.limit_by_score(least);
    constexpr int64_t kStep = kLanes<int32_t>;
    const int64_t stride = round_up(needed_, kStep);
    if (list.threshold() < IntegerBound::kLast) return;  // Few pass already.
    if (least == IntegerBound::kUnbounded || 2 * stride > points) return;
    // The highest of the minima of `stride` disjoint sets.
    Ints highest = broadcast(least);
    for (int64_t first = 0; first < stride; first += kStep) {
      Ints minima = load(scores + first);
      for (int64_t i = first + stride; i + kStep <= points; i += stride) {
        minima = lesser(minima, load(scores + i));
      }
      highest = greater(highest, minima);
    }
    list.limit_by_score(fold_lanes<Ints, greater<Ints>>(highest));
  }

  // A point that follows enough copies of itself loses to them all.
  bool find_eligible(const int32_t* copies, int64_t points) {
    uint64_t any = 0;
    for (int64_t first = 0; first < points; first += kPointGroup) {
      const uint64_t present = ~uint64_t{0} >> std::max<int64_t>(first + kPointGroup - points, 0);
      const uint64_t eligible = present & at_most(copies + first, static_cast<int32_t>(needed_ - 1));
      eligible_[first / kPointGroup] = eligible;
      any |= eligible;
    }
    return any != 0;
  }

  void collect(Query& query, const int32_t* scores, Range points) {
    // Which groups have a candidate is unpredictable, so the scan does not branch on it.
    const int32_t threshold = query.list.threshold();
    BlockBits passing;
    uint32_t groups = 0;
    for (int64_t group = 0; group * kPointGroup < points.size(); ++group) {
      passing[group] = at_most(scores + (group * kPointGroup), threshold) & eligible_[group];
      groups |= static_cast<uint32_t>(passing[group] != 0) << group;
    }
    const int64_t offset = points.begin - points_.begin;
    Candidate* end = found_;
    for (; groups != 0; groups &= groups - 1) {
      const int64_t group = std::countr_zero(groups);
      for (uint64_t bits = passing[group]; bits != 0; bits &= bits - 1) {
        const int64_t i = (group * kPointGroup) + std::countr_zero(bits);
        *end++ = {.score = scores[i], .point = static_cast<int32_t>(offset + i)};
      }
    }
    if (!query.list.add({found_, end})) refine_early(query);
  }

  void refine_early(Query& query) {
    refiner_.start(query.row);
    refine(query, query.list.take());
    tighten(query);
    // Beyond this the fallback is faster.
    if (query.refined > needed_ + (points_.size() / 6)) query.kind = Kind::unbounded;
  }

  static void tighten(Query& query) {
    query.best.cut();
    query.list.limit_to(query.best.limit().distance);
  }

  // The lowest scores go first, since their distances tighten the threshold for the rest.
  [[gnu::noinline]] void refine(Query& query, std::span<Candidate> candidates) {
    if (std::ssize(candidates) > needed_ + kLanes<double>) {
      const size_t lowest = query.list.partition(candidates);
      query.refined +=
          refiner_.refine(candidates.first(lowest), points_.begin, query.list.threshold(), query.best);
      tighten(query);
      candidates = candidates.subspan(lowest);
    }
    query.refined += refiner_.refine(candidates, points_.begin, query.list.threshold(), query.best);
  }

  // Whether query.best now holds the answer.
  bool decide(Query& query) {
    if (query.kind == Kind::unbounded) return false;
    const std::span<Candidate> candidates = query.list.take();
    const bool has_no_rival = candidates.size() == 1 && query.refined == 0;
    if (has_no_rival && !plan_.needs_distances() && !plan_.params().exclude_self) {
      query.best.offer({0, points_.begin + candidates[0].point});
      return true;
    }
    refiner_.start(query.row);
    if (query.kind == Kind::bounded) {
      refine(query, candidates);
      return true;
    }
    // A zero query ties with every point, so the first ones win, unless one is at NaN.
    const int64_t end = points_.clamp(points_.begin + needed_);
    for (int64_t point = points_.begin; point < end; ++point) refiner_.add(point, query.best);
    refiner_.finish(query.best);
    query.best.cut();
    return !is_nan(query.best.limit().distance);
  }

  SearchPlan& plan_;
  int64_t features_, pairs_, needed_;
  Blocking blocking_;
  PointCloud x_, y_;
  Packer packer_;
  Refiner refiner_;
  BlockScores* scores_;
  Candidate* found_;
  int32_t* packed_queries_;
  PackedPoints<int32_t> chunk_;
  PackedPoints<const int32_t> prepared_{};
  std::vector<Query> queries_;
  std::vector<Candidate> candidates_;  // The shortlists' room, which grows with k.
  ScoreBlock score_tile_, score_one_;

  Range points_{};
  BlockBits eligible_{};
  // The first points of the search that is preprocessed and of the chunk that is packed.
  int64_t preprocessed_ = -1, packed_ = -1;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
