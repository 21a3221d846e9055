#pragma once

#include "cuda/nearest/scores.cuh"

// The queries of one of the filter's blocks, and which tiles of points they need.
namespace backreel::detail::gpu::search {

// By the whole block. Each scoring warp fills in its own queries.
__device__ inline void describe_queries(const FilterJob& job, int first_query, int warp, RingHeader& header) {
  const int place = (warp * kWarpQueries) + lane_index();
  const bool describes = lane_index() < kWarpQueries && warp < kScoringWarps;
  QueryState state{};
  if (describes && place < job.plan.ring.block_queries() && first_query + place < job.query_count) {
    state = job.queries[first_query + place];
  }
  const float radius = state.is_filtered() ? job.frames[Frame::of_batch_at(state.first_point)].radius : 0;
  if (describes) {
    header.queries[place].points =
        state.is_filtered() ? PointRange{state.first_point, state.end_point} : PointRange{job.point_count, 0};
  }
  // Loading can start while the radius is on its way.
  __syncthreads();
  if (describes) {
    header.queries[place].length = state.length;
    header.queries[place].radius = radius;
  }
  __syncwarp();
}

// The smallest span of tiles that holds the points of these queries.
template <int Count>
__device__ PointRange tiles_of_any(const BlockQuery* queries) {
  PointRange points = queries[lane_index() % Count].points;
#pragma unroll
  for (int done = kWarpThreads; done < Count; done += kWarpThreads) {
    const PointRange more = queries[done + lane_index()].points;
    points = {min(points.begin, more.begin), max(points.end, more.end)};
  }
  const int end = __reduce_max_sync(kFullMask, points.end);
  const int begin = min(__reduce_min_sync(kFullMask, points.begin), end);
  return {begin / kPackedTileRows, (end + kPackedTileRows - 1) / kPackedTileRows};
}

// The tiles that lie wholly in the batch of each of a warp's queries.
__device__ inline PointRange tiles_of_all(const BlockQuery* queries, int point_count) {
  const BlockQuery& query = queries[lane_index() % kWarpQueries];
  const PointRange points = query.is_idle() ? PointRange{0, point_count} : query.points;
  return {(__reduce_max_sync(kFullMask, points.begin) + kPackedTileRows - 1) / kPackedTileRows,
          __reduce_min_sync(kFullMask, points.end) / kPackedTileRows};
}

// Where the lane's query q stands among the block's.
__device__ inline int own_place(int warp, int q) {
  return (warp * kWarpQueries) + (q * kWarpQueries / kLaneQueries) + (lane_index() / kQueryLanes);
}

}  // namespace backreel::detail::gpu::search
