#pragma once

#include "cuda/nearest/scores.cuh"

// The filter's epilogues for several neighbours: one for the sample, and one for the hits.
namespace backreel::detail::gpu::nearest {

// Keeps the least score of each group of the sample. No point is in two groups, so if k minima are under some
// score, so are k points. A lane has four groups in each run of tiles, and the runs take the groups in turn.
class MinimaEpilogue {
 public:
  static constexpr bool kWaitsForItself = false;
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
  // The pass before has waited for the packed rows, so the pipeline can fill while the thresholds are found.
  static constexpr bool kWaitsForItself = true;
  struct LocalMemory {};

  __device__ static PointRange points_to_score(const FilterParams& /*filter*/, PointRange batch) {
    return batch;
  }

  __device__ HitsEpilogue(const ConsumerWarp& consumer, LocalMemory& /*unused*/) : consumer_(consumer) {
    ptx::pdl_wait();
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      thresholds_[q] = consumer.block_query(q).is_idle()
                           ? -kInfinity
                           : __ldcg(&consumer.filter.queries[consumer.query(q)].threshold);
    }
  }

  template <class Accumulator>
  __device__ __forceinline__ void take_tile(Accumulator& acc, int tile) {
    const float lowest[kLaneQueries] = {min_score_of(acc, 0), min_score_of(acc, 1)};
    if (!__any_sync(kFullMask, lowest[0] < thresholds_[0] || lowest[1] < thresholds_[1])) return;
    // Both queries wait for their slots together.
    uint32_t masks[kLaneQueries] = {};
    int slots[kLaneQueries] = {};
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      if (!(lowest[q] < thresholds_[q])) continue;
      masks[q] = passing_mask(thresholds_[q], acc, q);
      slots[q] = reserve(q, __popc(masks[q]));
    }
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      if (masks[q] != 0) store(q, tile, masks[q], slots[q], fabsf(fmaxf(lowest[q], 0)));
    }
  }

  __device__ void finish() const {
    __syncwarp();
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      const BlockQuery& own = consumer_.block_query(q);
      if (counts_alone() && !own.is_idle()) {
        consumer_.filter.queries[consumer_.query(q)].candidates = own.hits;
      }
    }
  }

 private:
  // Then the count can be in shared memory, which answers much sooner.
  __device__ bool counts_alone() const { return consumer_.filter.plan.splits == 1; }

  __device__ int reserve(int q, int hits) const {
    return counts_alone() ? atomicAdd(&consumer_.block_query(q).hits, hits)
                          : atomicAdd(&consumer_.filter.queries[consumer_.query(q)].candidates, hits);
  }

  __device__ void store(int q, int tile, uint32_t mask, int slot, float least) {
    ScoredPoint* slots = consumer_.filter.candidates_of(consumer_.query(q));
    float score = least;
#pragma unroll 1
    do {
      if (slot >= consumer_.filter.plan.slots) {
        thresholds_[q] = -kInfinity;
        return;
      }
      slots[slot++] = {score, point_of(tile, __ffs(mask) - 1)};
      score = -least;
      mask &= mask - 1;
    } while (mask != 0);
  }

  ConsumerWarp consumer_;
  float thresholds_[kLaneQueries];
};

}  // namespace backreel::detail::gpu::nearest
