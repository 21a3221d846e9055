#pragma once

#include "cuda/nearest/filter_params.h"
#include "cuda/primitives/pipeline.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail::gpu::search {

// A warp scores so many queries, and one more warp loads for all.
constexpr int kWarpQueries = 16;
constexpr int kScoringWarps = kMaxBlockQueries / kWarpQueries;
constexpr int kFilterThreads = (kScoringWarps + 1) * kWarpThreads;

// Rows of y, or tiles of them.
struct alignas(8) PointRange {
  int begin, end;

  __device__ PointRange piece(int index, int pieces) const {
    const int size = (end - begin + pieces - 1) / pieces;
    return {min(begin + (index * size), end), min(begin + ((index + 1) * size), end)};
  }
};

// What does not change during a sweep. Registers are too few to hold it.
struct alignas(16) BlockQuery {
  PointRange points;  // If there are none, they change no minimum of `begin` and no maximum of `end`.
  float length, radius;

  __device__ bool is_idle() const { return points.end == 0; }
};

// The start of the filter's shared memory.
struct RingHeader {
  Pipeline<RingShape::kMaxStages> pipeline;
  ptx::Mbarrier queries_kept;
  BlockQuery queries[kMaxBlockQueries];
};
static_assert(sizeof(RingHeader) <= RingShape::kHeaderBytes);

// One warp's place in the ring of stages through which the points pass. A stage holds some slices of a tile
// of points, then the same slices of each tile of queries unless those are kept.
class PointRing {
 public:
  __device__ PointRing(RingHeader& header, RingShape shape) : header_(header), shape_(shape) {}

  __device__ ptx::Mbarrier& producer_acquire() const { return header_.pipeline.producer_acquire(state_); }
  __device__ void consumer_wait() const {
    if (!was_full_) header_.pipeline.consumer_wait(state_);
  }

  __device__ void advance() {
    state_.advance(shape_.stages);
    points_ = state_.stage() == 0 ? first_stage() : points_ + shape_.stage_bytes();
  }

  // By a whole warp that has done with the stage. So many of its lanes arrive.
  template <int Lanes>
  __device__ void consumer_release() {
    __syncwarp();
    if (lane_index() < Lanes) header_.pipeline.empty_barrier(state_).arrive();
    advance();
    // The test's latency passes as the warp looks at its scores.
    was_full_ = header_.pipeline.is_full(state_);
  }

  __device__ uint32_t points() const { return points_; }

  // The address of one of the block's queries if they are kept, else how far it is from a stage's points.
  __device__ uint32_t place_of_query(int query) const {
    const int tile = query / kPackedTileRows;
    const int row_offset = query % kPackedTileRows * kPackBytes;
    if (!shape_.keeps_queries()) return ((1 + tile) * shape_.stage_slices * kSliceBytes) + row_offset;
    return ptx::shared_address(&header_) + RingShape::kHeaderBytes +
           (tile * shape_.kept_slices * kSliceBytes) + row_offset;
  }

 private:
  __device__ uint32_t first_stage() const {
    return ptx::shared_address(&header_) + RingShape::kHeaderBytes + shape_.kept_bytes();
  }

  RingHeader& header_;
  RingShape shape_;
  PipelineState<RingShape::kMaxStages> state_;
  uint32_t points_ = first_stage();
  bool was_full_ = false;
};

}  // namespace backreel::detail::gpu::search
