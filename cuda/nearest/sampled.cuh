#pragma once

#include "cuda/nearest/estimates.h"
#include "cuda/nearest/scores.cuh"

// The filter's epilogues for several neighbours: a pass over a sample, and a pass under the threshold from
// it.
namespace backreel::detail::gpu::nearest {

// Keeps the least score of each group of the sample. No point is in two groups, so if k minima are under some
// score, so are k points. A lane has four groups in each run of tiles, and the runs take the groups in turn.
class MinimaEpilogue {
 public:
  struct LocalMemory {};

  // The sample ends with a tile, which then needs no mask.
  __device__ static PointRange points_to_score(const FilterParams& filter, PointRange batch) {
    const auto end =
        static_cast<int>(round_up(batch.begin + filter.sample.size_for(batch.size()), kPackedTileRows));
    return {batch.begin, min(end, batch.end)};
  }

  __device__ MinimaEpilogue(const ConsumerWarp& consumer, LocalMemory& /*unused*/) : consumer_(consumer) {
    // Even the warp's smallest sample must reach all its groups.
    const BlockQuery& own =
        consumer.shared.queries[(consumer.warp * kWarpQueries) + (lane_index() % kWarpQueries)];
    const int points =
        __reduce_min_sync(kFullMask, own.is_idle() ? consumer.filter.points.count : own.points.size());
    run_tiles_ = max(points / (consumer.filter.sample.groups * SamplePlan::kGroupPoints), 1);
    clear();
  }

  template <class Accumulator>
  __device__ __forceinline__ void take_tile(Accumulator& acc, int tile) {
    if (tile >= run_end_) {
      finish();
      clear();
      run_ = tile / run_tiles_;
      run_end_ = (run_ + 1) * run_tiles_;
    }
#pragma unroll
    for (int i = 0; i < kLaneQueries * kLaneGroups; ++i) {
      const float least = min_score_of<SamplePlan::kGroupPoints>(acc, i / kLaneGroups,
                                                                 i % kLaneGroups * SamplePlan::kGroupPoints);
      minima_[i] = min(minima_[i], __float_as_int(least));
    }
  }

  __device__ __forceinline__ void finish() {
    const int first =
        (run_ % (consumer_.filter.sample.groups / SamplePlan::kTileGroups) * SamplePlan::kTileGroups) +
        (lane_index() % kQueryLanes);
#pragma unroll
    for (int i = 0; i < kLaneQueries * kLaneGroups; ++i) {
      const int q = i / kLaneGroups;
      if (minima_[i] >= __float_as_int(kMaxThreshold) || consumer_.block_query(q).is_idle()) continue;
      // No true score is negative, so raising one to 0 only reduces its error.
      atomicMin(&consumer_.filter.minima_of(consumer_.query(q))[first + (i % kLaneGroups * kQueryLanes)],
                max(minima_[i], 0));
    }
  }

 private:
  static constexpr int kLaneGroups = SamplePlan::kTileGroups / kQueryLanes;

  __device__ void clear() {
#pragma unroll
    for (int& least : minima_) least = __float_as_int(kMaxThreshold);
  }

  ConsumerWarp consumer_;
  int run_tiles_;
  int run_ = 0, run_end_ = 0;
  int minima_[kLaneQueries * kLaneGroups];
};

// Lists every point that scores under the query's threshold.
class HitsEpilogue {
 public:
  struct LocalMemory {};

  __device__ static PointRange points_to_score(const FilterParams& /*filter*/, PointRange batch) {
    return batch;
  }

  __device__ HitsEpilogue(const ConsumerWarp& consumer, LocalMemory& /*unused*/) : consumer_(consumer) {
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      thresholds_[q] = consumer.block_query(q).is_idle()
                           ? -kInfinity
                           : consumer.filter.queries[consumer.query(q)].threshold;
    }
  }

  template <class Accumulator>
  __device__ __forceinline__ void take_tile(Accumulator& acc, int tile) {
    const float lowest[kLaneQueries] = {min_score_of(acc, 0), min_score_of(acc, 1)};
    // The slots of the last tile's hits have had a tile's time to arrive.
    finish();
    tile_ = tile;
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      const bool passes = lowest[q] < thresholds_[q];
      if (!__any_sync(kFullMask, passes)) continue;
      const uint32_t mask = passing_mask(thresholds_[q], acc, q);
      if (!passes) continue;
      hits_[q] = {.mask = mask,
                  .score = max(__float_as_int(lowest[q]), 0),
                  .slot = atomicAdd(&consumer_.filter.queries[consumer_.query(q)].candidates, __popc(mask))};
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      ScoredPoint* slots = consumer_.filter.candidates_of(consumer_.query(q));
      Hits& hits = hits_[q];
#pragma unroll 1
      for (; hits.mask != 0; hits.mask &= hits.mask - 1, hits.score |= kSignBit, ++hits.slot) {
        if (hits.slot < consumer_.filter.plan.slots) {
          slots[hits.slot] = {__int_as_float(hits.score), point_of(tile_, __ffs(hits.mask) - 1)};
        } else {
          thresholds_[q] = -kInfinity;
        }
      }
    }
  }

 private:
  static constexpr int kSignBit = std::numeric_limits<int>::min();

  // One lane's, in one tile.
  struct Hits {
    uint32_t mask;
    int score;  // The bits of their least.
    int slot;
  };

  ConsumerWarp consumer_;
  float thresholds_[kLaneQueries];
  Hits hits_[kLaneQueries] = {};
  int tile_ = 0;
};

}  // namespace backreel::detail::gpu::nearest
