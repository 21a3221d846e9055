#pragma once

#include <limits>

#include "ring.cuh"

namespace backreel::detail::gpu {

// Tensor cores spread a query's scores for a tile of points over four adjacent lanes, each of which holds
// those of two queries.
constexpr int kQueryLanes = 4;
constexpr int kLaneQueries = 2;
constexpr int kLaneScores = kPackedTileRows / kQueryLanes;

// Score i of one of the lane's queries, and how far its point is from that of score 0.
template <class Sums>
__device__ float& score_of(Sums& sums, int query, int i) {
  return sums[(4 * (i / 2)) + (2 * query) + (i % 2)];
}
__device__ inline int point_offset(int i) { return (8 * (i / 2)) + (i % 2); }

// The points of one tile that a lane found under the bar.
struct Sighting {
  float least_score;
  int first_point;
  uint32_t mask;
};

// In local memory, which only the rare tile with a candidate touches. One more than the most stands for all
// that found no room.
constexpr int kMostSightings = 24;
using Sightings = Sighting[kMostSightings + 1];

// One lane's candidates for one query. The bar falls as better points turn up, and the four lanes agree on
// it.
class Shortlist {
 public:
  __device__ Shortlist(const FilterJob& job, int query) {
    if (query >= job.query_count) return;
    const QueryState state = job.queries[query];
    if (!state.is_filtered()) return;
    points_ = {state.first_point, state.end_point};
    length_ = state.length;
    radius_ = job.frames[Frame::of_batch_at(state.first_point)].radius;
    bar_ = kHighestBar;
  }

  // Those of an idle list change no minimum of `begin` and no maximum of `end`.
  __device__ Span points() const { return points_; }
  __device__ bool is_idle() const { return points_.end == 0; }
  __device__ bool admits(float score) const { return score < bar_; }

  // Makes the points of other batches lose.
  template <class Sums>
  __device__ void hide_strangers(Sums& sums, int query, int first_point) const {
    const int begin = points_.begin - first_point;
    const int end = points_.end - first_point;
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      if (point_offset(i) < begin || point_offset(i) >= end) score_of(sums, query, i) = kHighestBar;
    }
  }

  // For the whole warp, once any lane has a score under its bar.
  template <class Sums>
  __device__ void take(Sums& sums, int query, int first_point, float least_score, const ErrorBound& bound,
                       Sightings& sightings) {
    // No squared distance is negative, so raising a score to 0 only lessens its error.
    least_score = admits(least_score) ? fmaxf(least_score, 0) : kHighestBar;
    const float earlier_least = least_;
    least_ =
        fminf(least_, reduce_lanes<kQueryLanes>(least_score, [](float a, float b) { return fminf(a, b); }));
    bar_ = fminf(bar_, bound.bar(least_, length_, radius_));
    if (!admits(earlier_least)) count_ = 0;

    // The sign of a difference costs half as much to collect as the result of a comparison.
    uint32_t mask = 0;
#pragma unroll
    for (int i = kLaneScores - 1; i >= 0; --i) {
      mask = __funnelshift_l(__float_as_uint(score_of(sums, query, i) - bar_), mask, 1);
    }
    if (!admits(least_score)) return;
    if (count_ == kMostSightings) drop_stale(sightings);
    if (count_ < kMostSightings) {
      sightings[count_++] = {least_score, first_point, mask};
    } else {
      float& least_lost = sightings[kMostSightings].least_score;
      least_lost = count_ == kMostSightings ? least_score : fminf(least_lost, least_score);
      count_ = kMostSightings + 1;
    }
  }

  // For the whole warp. Other blocks may have other points of the same query, and may have done better.
  __device__ void share_least_score(const FilterJob& job, int query) {
    float known = least_;
    if (lane_index() % kQueryLanes == 0 && !is_idle()) {
      known = __int_as_float(
          atomicMin(reinterpret_cast<int*>(&job.queries[query].least_score), __float_as_int(least_)));
    }
    least_ = fminf(least_, __shfl_sync(kWholeWarp, known, 0, kQueryLanes));
    bar_ = fminf(bar_, job.bound.bar(least_, length_, radius_));
  }

  __device__ void publish(const FilterJob& job, int query, Sightings& sightings) {
    const bool lost_some = count_ > kMostSightings && admits(sightings[kMostSightings].least_score);
    count_ = min(count_, kMostSightings);
    drop_stale(sightings);
    int found = lost_some ? job.plan.slots + 1 : 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) found += __popc(sightings[i].mask);
    if (found == 0) return;
    int slot = atomicAdd(&job.queries[query].candidates, found);
    if (slot + found > job.plan.slots) return;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const Sighting sighting = sightings[i];
      for (uint32_t mask = sighting.mask; mask != 0; mask &= mask - 1) {
        job.candidate(query, slot++) = {sighting.least_score,
                                        sighting.first_point + point_offset(__ffs(mask) - 1)};
      }
    }
  }

 private:
  __device__ void drop_stale(Sightings& sightings) {
    int kept = 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      if (admits(sightings[i].least_score)) sightings[kept++] = sightings[i];
    }
    count_ = kept;
  }

  Span points_ = {std::numeric_limits<int>::max(), 0};
  float length_ = 0;
  float radius_ = 0;
  float bar_ = -std::numeric_limits<float>::infinity();
  float least_ = kHighestBar;
  int count_ = 0;
};

// Scores that are not negative are ordered as their bits are, and integers can be compared three at a time.
// Among negative ones this picks any.
template <class Sums>
__device__ float least_score_of(Sums& sums, int query) {
  const auto bits = [&](int i) { return static_cast<int>(ptx::bits_of_sum(score_of(sums, query, i))); };
  int least = min(bits(0), bits(1));
#pragma unroll
  for (int i = 2; i < kLaneScores; i += 2) least = __vimin3_s32(least, bits(i), bits(i + 1));
  return __int_as_float(least);
}

}  // namespace backreel::detail::gpu
