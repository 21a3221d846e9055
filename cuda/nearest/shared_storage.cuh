#pragma once

#include "cuda/nearest/filter_params.h"
#include "cuda/primitives/pipeline.cuh"
#include "cuda/primitives/warp.cuh"

// What the filter's warps share: the block's queries, the pipeline and its stages.
namespace backreel::detail::gpu::nearest {

constexpr int kWarpQueries = 16;  // The M of one mma.sync, or of a warp's part of a wgmma.
constexpr int kConsumerWarps = kMaxBlockQueries / kWarpQueries;
constexpr int kProducerWarp = kConsumerWarps;
constexpr int kFilterThreads = (kConsumerWarps + 1) * kWarpThreads;

// What the mainloop seldom needs. It is in shared memory for lack of registers.
struct alignas(16) BlockQuery {
  PointRange points;  // If idle, it runs backwards from the last to 0, and adds nothing to a union.
  float length;
  union {
    float radius;  // For one neighbour.
    int hits;      // For several.
  };

  __device__ bool is_idle() const { return points.end == 0; }
};

// The start of the filter's shared memory.
struct SharedStorage {
  Pipeline<PipelineShape::kMaxStages> pipeline;
  ptx::Mbarrier queries_full;
  BlockQuery queries[kMaxBlockQueries];
};
static_assert(sizeof(SharedStorage) <= PipelineShape::kHeaderBytes);

// Each consumer warp loads its own queries. The producer may call it too, to wait for them.
template <class Epilogue>
__device__ void load_block_queries(const FilterParams& filter, int first_query, int warp, bool with_producer,
                                   SharedStorage& shared) {
  const int index = (warp * kWarpQueries) + lane_index();
  const bool loads = lane_index() < kWarpQueries && warp < kConsumerWarps;
  QueryState state{};
  if (loads && index < filter.plan.pipeline.block_queries() && first_query + index < filter.query_count) {
    // Past L1, since the hits' pass has not waited yet.
    const QueryState& own = filter.queries[first_query + index];
    state.batch = {__ldcg(&own.batch.begin), __ldcg(&own.batch.end)};
    state.length = __ldcg(&own.length);
  }
  const float radius = state.is_filtered() && !filter.has_sample() ? filter.stats_of(state.batch).radius : 0;
  if (loads) {
    shared.queries[index].points = state.is_filtered() ? Epilogue::points_to_score(filter, state.batch)
                                                       : PointRange{filter.points.count, 0};
  }
  // The producer can start while the radius is still in flight.
  with_producer ? ptx::named_barrier_sync<kFilterThreads>(1)
                : ptx::named_barrier_sync<kConsumerWarps * kWarpThreads>(1);
  if (loads) {
    shared.queries[index].length = state.length;
    shared.queries[index].radius = radius;
  }
  __syncwarp();
}

// The smallest range of tiles that covers every lane's points.
__device__ inline PointRange covering_tiles(PointRange points) {
  const int end = __reduce_max_sync(kFullMask, points.end);
  const int begin = min(__reduce_min_sync(kFullMask, points.begin), end);
  return {begin / kPackedTileRows, (end + kPackedTileRows - 1) / kPackedTileRows};
}

// The least range that holds the points of this lane's share of these queries.
template <int Count>
__device__ PointRange lane_points(const BlockQuery* queries) {
  PointRange points = queries[lane_index() % Count].points;
#pragma unroll
  for (int done = kWarpThreads; done < Count; done += kWarpThreads) {
    const PointRange more = queries[done + lane_index()].points;
    points = {min(points.begin, more.begin), max(points.end, more.end)};
  }
  return points;
}

// The tiles that lie wholly in the batch of each of a warp's queries, and so need no mask.
__device__ inline PointRange tile_intersection(const BlockQuery* queries, int point_count) {
  const BlockQuery& query = queries[lane_index() % kWarpQueries];
  const PointRange points = query.is_idle() ? PointRange{0, point_count} : query.points;
  return {(__reduce_max_sync(kFullMask, points.begin) + kPackedTileRows - 1) / kPackedTileRows,
          __reduce_min_sync(kFullMask, points.end) / kPackedTileRows};
}

// One warp's current stage, and its address. A stage holds some slices of a tile of points, then the same
// slices of each tile of queries unless those are resident.
class StageCursor {
 public:
  __device__ StageCursor(SharedStorage& shared, PipelineShape shape) : shared_(shared), shape_(shape) {}

  __device__ ptx::Mbarrier& producer_acquire() const { return shared_.pipeline.producer_acquire(state_); }
  __device__ void consumer_wait() const {
    if (!was_full_) shared_.pipeline.consumer_wait(state_);
  }

  __device__ void advance() {
    state_.advance(shape_.stages);
    points_ = state_.stage() == 0 ? first_stage() : points_ + shape_.stage_bytes();
  }

  // Called by the whole warp, of which `Lanes` lanes arrive. It also advances.
  template <int Lanes>
  __device__ void consumer_release() {
    __syncwarp();
    if (lane_index() < Lanes) shared_.pipeline.empty_barrier(state_).arrive();
    advance();
    // The test's latency is hidden while the warp scans its scores.
    was_full_ = shared_.pipeline.is_full(state_);
  }

  __device__ uint32_t points() const { return points_; }

  // The address of a resident query, or else its offset from a stage's points.
  __device__ uint32_t query_address(int query) const {
    const int tile = query / kPackedTileRows;
    const int row_offset = query % kPackedTileRows * kPackBytes;
    if (!shape_.has_resident_queries()) return ((1 + tile) * shape_.stage_slices * kSliceBytes) + row_offset;
    return ptx::shared_address(&shared_) + PipelineShape::kHeaderBytes +
           (tile * shape_.resident_slices * kSliceBytes) + row_offset;
  }

 private:
  __device__ uint32_t first_stage() const {
    return ptx::shared_address(&shared_) + PipelineShape::kHeaderBytes + shape_.resident_bytes();
  }

  SharedStorage& shared_;
  PipelineShape shape_;
  PipelineState<PipelineShape::kMaxStages> state_;
  uint32_t points_ = first_stage();
  bool was_full_ = false;
};

}  // namespace backreel::detail::gpu::nearest
