#pragma once

#include "cuda/nearest/scores.cuh"

// The filter's epilogue for one neighbour, whose threshold falls with the best score so far.
namespace backreel::detail::gpu::nearest {

// The points of one tile that passed the threshold in one lane.
struct TileHit {
  float min_score;
  int tile;
  uint32_t mask;
};

// In local memory, which only the rare tile with a candidate touches. Both queries' fit in the default stack.
constexpr int kMaxTileHits = 40;
using TileHits = TileHit[kMaxTileHits];

// One lane's candidates for one query. Its four lanes share a threshold, which falls with the best score.
class CandidateList {
 public:
  __device__ explicit CandidateList(const BlockQuery& query)
      : threshold_(query.is_idle() ? -kInfinity : kMaxThreshold) {}

  __device__ bool passes(float score) const { return score < threshold_; }

  // The least of the tile's scores is `min_score` in this lane, and `query_min` in all four, which gives
  // `threshold`.
  template <class Accumulator>
  __device__ void add_tile(Accumulator& acc, int q, int tile, float min_score, float query_min,
                           float threshold, TileHits& hits) {
    const float previous_min = min_score_;
    min_score_ = fminf(min_score_, query_min);
    threshold_ = fminf(threshold_, threshold);
    if (!passes(previous_min)) count_ = 0;

    const uint32_t mask = passing_mask(threshold_, acc, q);
    if (!passes(min_score)) return;
    if (count_ == kMaxTileHits) {
      // To sift a full list would stall the pipeline. If its oldest hit is stale it starts again.
      unlisted_ = previous_min;
      count_ = passes(hits[0].min_score) ? kClosed : 0;
    }
    if (count_ == kClosed) {
      unlisted_ = min_score_;
    } else {
      hits[count_++] = {min_score, tile, mask};
    }
  }

  // Other splits have other points of the same query. Its first lane gets their lowest threshold so far.
  __device__ float share_threshold(const FilterParams& filter, int query) const {
    if (lane_index() % kQueryLanes != 0 || min_score_ == kMaxThreshold) return threshold_;
    const auto atomic_min = [](float& global, float own) {
      return __int_as_float(atomicMin(reinterpret_cast<int*>(&global), __float_as_int(own)));
    };
    atomic_min(filter.queries[query].kth_score, min_score_);
    return atomic_min(filter.queries[query].threshold, threshold_);
  }

  // The slots that a query's four lanes have reserved together.
  struct Reservation {
    int first;  // Valid only in the last lane.
    int lane_offset;
    int lane_count;
  };

  // The whole warp calls this and store(). A lane with too many lists only enough to group the query by.
  __device__ Reservation reserve_slots(const FilterParams& filter, int query, float lowest,
                                       const TileHits& hits) {
    if (filter.plan.splits > 1) {
      threshold_ = fminf(threshold_, __shfl_sync(kFullMask, lowest, 0, kQueryLanes));
    }
    // What remains of a list that started again helps to group the query.
    count_ = passes(unlisted_) ? kMaxTileHits : min(count_, kMaxTileHits);
    int found = 0;
    for_each_hit<2>(hits, [&](const TileHit& hit) { found += __popc(hit.mask); });
    // Whatever is left out must score no less than the marker, since another split may yet rule that out.
    constexpr int kBesideMarker = (Fallback::kLabelledSlots / kQueryLanes) - 1;
    if (found > (passes(unlisted_) ? kBesideMarker : max(filter.plan.slots / 5, FilterPlan::kSlotStep))) {
      unlisted_ = min_score_;
    }
    if (passes(unlisted_)) found = 1 + min(found, kBesideMarker);
    const int inclusive = inclusive_sum<kQueryLanes>(found);
    const bool reserves = lane_index() % kQueryLanes == kQueryLanes - 1 && inclusive > 0;
    return {.first = reserves ? atomicAdd(&filter.queries[query].candidates, inclusive) : 0,
            .lane_offset = inclusive - found,
            .lane_count = found};
  }

  __device__ void store(const FilterParams& filter, int query, Reservation slots,
                        const TileHits& hits) const {
    int slot = __shfl_sync(kFullMask, slots.first, kQueryLanes - 1, kQueryLanes) + slots.lane_offset;
    const int end = min(slot + slots.lane_count, filter.plan.slots);
    if (slot >= end) return;
    if (passes(unlisted_)) filter.transposed_candidate(query, slot++) = {unlisted_, ScoredPoint::kUnlisted};
    for_each_hit<1>(hits, [&](const TileHit& hit) {
      for (uint32_t mask = hit.mask; mask != 0 && slot < end; mask &= mask - 1) {
        filter.transposed_candidate(query, slot++) = {hit.min_score, point_of(hit.tile, __ffs(mask) - 1)};
      }
    });
  }

 private:
  static constexpr int kClosed = kMaxTileHits + 1;

  // Those that still pass. Little of local memory stays in L1, so the first reader loads several at once.
  template <int Unroll, class Take>
  __device__ __forceinline__ void for_each_hit(const TileHits& hits, const Take& take) const {
#pragma unroll 1
    for (int first = 0; first < count_; first += Unroll) {
      TileHit loaded[Unroll];
#pragma unroll
      for (int i = 0; i < Unroll; ++i) loaded[i] = hits[min(first + i, count_ - 1)];
#pragma unroll
      for (int i = 0; i < Unroll; ++i) {
        if (first + i < count_ && passes(loaded[i].min_score)) take(loaded[i]);
      }
    }
  }

  float threshold_;
  float min_score_ = kMaxThreshold;  // Of all four lanes' scores.
  float unlisted_ = kMaxThreshold;   // No hit that the list has lost scored less.
  int count_ = 0;
};

class NearestEpilogue {
 public:
  static constexpr bool kWaitsForItself = false;
  // Apart from the rest, which can then stay in registers.
  using LocalMemory = TileHits[kLaneQueries];

  __device__ static PointRange points_to_score(const FilterParams& /*filter*/, PointRange batch) {
    return batch;
  }

  __device__ NearestEpilogue(const ConsumerWarp& consumer, LocalMemory& hits)
      : consumer_(consumer),
        hits_(hits),
        lists_{CandidateList(consumer.block_query(0)), CandidateList(consumer.block_query(1))} {}

  // In most tiles no score passes, and a lane only takes the minimum of its scores.
  template <class Accumulator>
  __device__ __forceinline__ void take_tile(Accumulator& acc, int tile) {
    float lowest[kLaneQueries] = {min_score_of(acc, 0), min_score_of(acc, 1)};
    const bool passes[kLaneQueries] = {lists_[0].passes(lowest[0]), lists_[1].passes(lowest[1])};
    if (!__any_sync(kFullMask, passes[0] || passes[1])) return;
    // No squared distance is negative, so raising a score to 0 only reduces its error.
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) lowest[q] = passes[q] ? fmaxf(lowest[q], 0) : kMaxThreshold;

    // Even lanes find the first query's threshold, and odd ones the second's, since short searches need both
    // in most tiles.
    const int own = lane_index() % kLaneQueries;
    float least = fminf(own == 0 ? lowest[0] : lowest[1],
                        __shfl_xor_sync(kFullMask, own == 0 ? lowest[1] : lowest[0], 1));
    least = fminf(least, __shfl_xor_sync(kFullMask, least, 2));
    const BlockQuery& query = consumer_.block_query(own);
    const float threshold = consumer_.filter.bound.threshold(least, query.length, query.radius);
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      if (!__any_sync(kFullMask, passes[q])) continue;
      lists_[q].add_tile(acc, q, tile, lowest[q], __shfl_sync(kFullMask, least, q, kQueryLanes),
                         __shfl_sync(kFullMask, threshold, q, kQueryLanes), hits_[q]);
    }
  }

  // Each step waits for memory, so both queries take it together.
  __device__ __forceinline__ void finish() {
    const FilterParams& filter = consumer_.filter;
    float thresholds[kLaneQueries];
    CandidateList::Reservation reservations[kLaneQueries];
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      thresholds[q] = lists_[q].share_threshold(filter, consumer_.query(q));
    }
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      reservations[q] = lists_[q].reserve_slots(filter, consumer_.query(q), thresholds[q], hits_[q]);
    }
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      lists_[q].store(filter, consumer_.query(q), reservations[q], hits_[q]);
    }
  }

 private:
  ConsumerWarp consumer_;
  LocalMemory& hits_;
  CandidateList lists_[kLaneQueries];
};

}  // namespace backreel::detail::gpu::nearest
