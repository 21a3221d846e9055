#pragma once

#include <limits>

#include "cuda/nearest/scores.cuh"

namespace backreel::detail::gpu::search {

// The points of one tile that a lane found under the bar.
struct Sighting {
  float least_score;
  int tile;
  uint32_t mask;
};

// In local memory, which only the rare tile with a candidate touches.
constexpr int kMaxSightings = 32;
using Sightings = Sighting[kMaxSightings];

// One lane's candidates for one query. Its four lanes agree on the bar, which falls with the least score.
class Shortlist {
 public:
  __device__ explicit Shortlist(const BlockQuery& query)
      : bar_(query.is_idle() ? -std::numeric_limits<float>::infinity() : kHighestBar) {}

  __device__ bool admits(float score) const { return score < bar_; }

  // For the whole warp, once any lane has a score under its bar.
  template <class Sums>
  __device__ void take(Sums& sums, int q, const BlockQuery& query, int tile, float least_score,
                       const ErrorBound& bound, Sightings& sightings) {
    // No squared distance is negative, so raising a score to 0 only lessens its error.
    least_score = admits(least_score) ? fmaxf(least_score, 0) : kHighestBar;
    const float earlier_least = least_;
    least_ =
        fminf(least_, warp_reduce<kQueryLanes>(least_score, [](float a, float b) { return fminf(a, b); }));
    bar_ = fminf(bar_, bound.bar(least_, query.length, query.radius));
    if (!admits(earlier_least)) count_ = 0;

    const uint32_t mask = mask_under(bar_, sums, q);
    if (!admits(least_score)) return;
    if (count_ == kMaxSightings && !admits(highest_)) drop_stale(sightings);
    if (count_ < kMaxSightings) sightings[count_] = {least_score, tile, mask};
    highest_ = count_ == 0 ? least_score : fmaxf(highest_, least_score);
    count_ = min(count_ + 1, kOverflowed);
  }

  // Other blocks may have other points of the same query. Its first lane learns their lowest bar so far.
  __device__ float share_bar(const FilterJob& job, int query) const {
    if (lane_index() % kQueryLanes != 0 || least_ == kHighestBar) return bar_;
    const auto lower = [](float& shared, float own) {
      return __int_as_float(atomicMin(reinterpret_cast<int*>(&shared), __float_as_int(own)));
    };
    lower(job.queries[query].least_score, least_);
    return lower(job.queries[query].bar, bar_);
  }

  // The slots that the four lanes have asked for together.
  struct Claim {
    int first;  // Known to the last lane.
    int count;
    int own_offset;
  };

  // This and the next are for the whole warp.
  __device__ Claim claim_slots(const FilterJob& job, int query, float shared_bar, Sightings& sightings) {
    if (job.plan.pieces > 1) bar_ = fminf(bar_, __shfl_sync(kFullMask, shared_bar, 0, kQueryLanes));
    const bool lost_some = count_ == kOverflowed && admits(least_);
    if (count_ == kOverflowed) count_ = 0;
    if (!admits(highest_)) drop_stale(sightings);
    int found = lost_some ? job.plan.slots + 1 : 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) found += __popc(sightings[i].mask);
    const int through_own = inclusive_sum<kQueryLanes>(found);
    const bool claims = lane_index() % kQueryLanes == kQueryLanes - 1 && through_own > 0;
    return {.first = claims ? atomicAdd(&job.queries[query].candidates, through_own) : 0,
            .count = from_last_lane(through_own),
            .own_offset = through_own - found};
  }

  __device__ void publish(const FilterJob& job, int query, Claim claim, const Sightings& sightings) const {
    const int first = from_last_lane(claim.first);
    if (first + claim.count > job.plan.slots) return;
    int slot = first + claim.own_offset;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const Sighting sighting = sightings[i];
      for (uint32_t mask = sighting.mask; mask != 0; mask &= mask - 1) {
        job.candidate(query, slot++) = {sighting.least_score, point_of(sighting.tile, __ffs(mask) - 1)};
      }
    }
  }

 private:
  static constexpr int kOverflowed = kMaxSightings + 1;

  __device__ static int from_last_lane(int value) {
    return __shfl_sync(kFullMask, value, kQueryLanes - 1, kQueryLanes);
  }

  __device__ void drop_stale(Sightings& sightings) {
    int kept = 0;
    highest_ = 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const Sighting sighting = sightings[i];
      if (!admits(sighting.least_score)) continue;
      sightings[kept++] = sighting;
      highest_ = fmaxf(highest_, sighting.least_score);
    }
    count_ = kept;
  }

  float bar_;
  float least_ = kHighestBar;  // Of all four lanes' scores.
  float highest_ = 0;          // Of this lane's sightings.
  int count_ = 0;
};

}  // namespace backreel::detail::gpu::search
