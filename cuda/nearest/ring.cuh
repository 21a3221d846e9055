#pragma once

#include "hopper/barrier.cuh"
#include "job.h"
#include "warp.cuh"

namespace backreel::detail::gpu {

// A warp scores so many queries, and one more warp loads for all.
constexpr int kWarpQueries = 16;
constexpr int kScoringWarps = kFilterQueries / kWarpQueries;
constexpr int kFilterThreads = (kScoringWarps + 1) * kWarpThreads;

// Rows of y, or tiles of them.
struct Span {
  int begin, end;
};

// The start of the filter's shared memory.
struct RingHeader {
  ptx::Barrier filled[RingShape::kMostStages];
  ptx::Barrier emptied[RingShape::kMostStages];
  ptx::Barrier queries_kept;
  Span points_of_warp[kScoringWarps];
};
static_assert(sizeof(RingHeader) <= RingShape::kHeaderBytes);

// One warp's place in the ring of stages through which the points pass. A stage holds some slices of a tile
// of points, then the same slices of each tile of queries unless those are kept.
class Ring {
 public:
  __device__ Ring(RingHeader& header, RingShape shape) : header_(header), shape_(shape) { rewind(); }

  __device__ ptx::Barrier& filled() const { return header_.filled[stage_]; }
  __device__ ptx::Barrier& emptied() const { return header_.emptied[stage_]; }
  __device__ void wait_until_filled() const { filled().wait_for_phase(lap_); }
  __device__ void wait_until_emptied() const { emptied().wait_for_phase(lap_ - 1); }

  __device__ void advance() {
    points_ += shape_.stage_bytes();
    if (++stage_ == shape_.stages) {
      rewind();
      ++lap_;
    }
  }

  __device__ uint32_t points() const { return points_; }
  __device__ uint32_t kept_queries(int tile) const {
    return ptx::shared_address(&header_) + RingShape::kHeaderBytes +
           (tile * shape_.kept_slices * kSliceBytes);
  }
  __device__ uint32_t staged_queries(int tile) const {
    return points() + ((1 + tile) * shape_.stage_slices * kSliceBytes);
  }

 private:
  __device__ void rewind() {
    stage_ = 0;
    points_ = ptx::shared_address(&header_) + shape_.stage_offset(0);
  }

  RingHeader& header_;
  RingShape shape_;
  int stage_;
  uint32_t points_;
  unsigned lap_ = 0;
};

}  // namespace backreel::detail::gpu
