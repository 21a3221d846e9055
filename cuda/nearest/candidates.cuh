#pragma once

#include <limits>

#include "cuda/nearest/scores.cuh"

// The filter's epilogue for one neighbour, whose threshold falls with the best score so far.
namespace backreel::detail::gpu::nearest {

// The points of one tile that passed the threshold in one lane.
struct TileHit {
  float min_score;
  int tile;
  uint32_t mask;
};

// In local memory, which only the rare tile with a candidate touches.
constexpr int kMaxTileHits = 32;
using TileHits = TileHit[kMaxTileHits];

// One lane's candidates for one query. Its four lanes share a threshold, which falls with the best score.
class CandidateList {
 public:
  __device__ explicit CandidateList(const BlockQuery& query)
      : threshold_(query.is_idle() ? -std::numeric_limits<float>::infinity() : kMaxThreshold) {}

  __device__ bool passes(float score) const { return score < threshold_; }

  // Called by the whole warp, if a score of any lane passes.
  template <class Accumulator>
  __device__ void add_tile(Accumulator& acc, int q, const BlockQuery& query, int tile, float min_score,
                           const ErrorBound& bound, TileHits& hits) {
    // No squared distance is negative, so raising a score to 0 only reduces its error.
    min_score = passes(min_score) ? fmaxf(min_score, 0) : kMaxThreshold;
    const float previous_min = min_score_;
    min_score_ =
        fminf(min_score_, warp_reduce<kQueryLanes>(min_score, [](float a, float b) { return fminf(a, b); }));
    threshold_ = fminf(threshold_, bound.threshold(min_score_, query.length, query.radius));
    if (!passes(previous_min)) count_ = 0;

    const uint32_t mask = passing_mask(threshold_, acc, q);
    if (!passes(min_score)) return;
    if (count_ == kMaxTileHits && !passes(max_listed_)) drop_stale(hits);
    if (count_ < kMaxTileHits) hits[count_] = {min_score, tile, mask};
    max_listed_ = count_ == 0 ? min_score : fmaxf(max_listed_, min_score);
    count_ = min(count_ + 1, kOverflowed);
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
    int count;
    int lane_offset;
  };

  // The whole warp calls this and store().
  __device__ Reservation reserve_slots(const FilterParams& filter, int query, float lowest, TileHits& hits) {
    if (filter.plan.splits > 1) {
      threshold_ = fminf(threshold_, __shfl_sync(kFullMask, lowest, 0, kQueryLanes));
    }
    const bool lost_hits = count_ == kOverflowed && passes(min_score_);
    if (count_ == kOverflowed) count_ = lost_hits ? kMaxTileHits : 0;
    if (!passes(max_listed_)) drop_stale(hits);
    int found = lost_hits ? filter.plan.slots + 1 : 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) found += __popc(hits[i].mask);
    const int inclusive = inclusive_sum<kQueryLanes>(found);
    const bool reserves = lane_index() % kQueryLanes == kQueryLanes - 1 && inclusive > 0;
    return {.first = reserves ? atomicAdd(&filter.queries[query].candidates, inclusive) : 0,
            .count = from_last_lane(inclusive),
            .lane_offset = inclusive - found};
  }

  __device__ void store(const FilterParams& filter, int query, Reservation slots,
                        const TileHits& hits) const {
    const int first = from_last_lane(slots.first);
    // A query with too many goes to the fallback, which groups it by a few of them.
    const bool overflows = first + slots.count > filter.plan.slots;
    const int lane_slots = min(filter.plan.slots, Fallback::kLabelledSlots) / kQueryLanes;
    int slot = overflows ? lane_index() % kQueryLanes * lane_slots : first + slots.lane_offset;
    const int end = overflows ? slot + lane_slots : filter.plan.slots;
#pragma unroll 1
    for (int i = 0; i < count_ && slot < end; ++i) {
      const TileHit hit = hits[i];
      for (uint32_t mask = hit.mask; mask != 0 && slot < end; mask &= mask - 1) {
        filter.transposed_candidate(query, slot++) = {hit.min_score, point_of(hit.tile, __ffs(mask) - 1)};
      }
    }
  }

 private:
  static constexpr int kOverflowed = kMaxTileHits + 1;

  __device__ static int from_last_lane(int value) {
    return __shfl_sync(kFullMask, value, kQueryLanes - 1, kQueryLanes);
  }

  __device__ void drop_stale(TileHits& hits) {
    int kept = 0;
    max_listed_ = 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const TileHit hit = hits[i];
      if (!passes(hit.min_score)) continue;
      hits[kept++] = hit;
      max_listed_ = fmaxf(max_listed_, hit.min_score);
    }
    count_ = kept;
  }

  float threshold_;
  float min_score_ = kMaxThreshold;  // Of all four lanes' scores.
  float max_listed_ = 0;             // The largest min_score among this lane's hits.
  int count_ = 0;
};

class NearestEpilogue {
 public:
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
    const float lowest[kLaneQueries] = {min_score_of(acc, 0), min_score_of(acc, 1)};
    if (!__any_sync(kFullMask, lists_[0].passes(lowest[0]) || lists_[1].passes(lowest[1]))) return;
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      if (__any_sync(kFullMask, lists_[q].passes(lowest[q]))) {
        lists_[q].add_tile(acc, q, consumer_.block_query(q), tile, lowest[q], consumer_.filter.bound,
                           hits_[q]);
      }
    }
  }

  // Each step waits for memory, so both queries take it together.
  __device__ __forceinline__ void finish() {
    const FilterParams& filter = consumer_.filter;
    float thresholds[kLaneQueries];
    CandidateList::Reservation reservations[kLaneQueries];
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q)
      thresholds[q] = lists_[q].share_threshold(filter, consumer_.query(q));
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q)
      reservations[q] = lists_[q].reserve_slots(filter, consumer_.query(q), thresholds[q], hits_[q]);
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q)
      lists_[q].store(filter, consumer_.query(q), reservations[q], hits_[q]);
  }

 private:
  ConsumerWarp consumer_;
  LocalMemory& hits_;
  CandidateList lists_[kLaneQueries];
};

}  // namespace backreel::detail::gpu::nearest
