#pragma once

#include "launch.cuh"
#include "shortlist.cuh"

// The third step of a filtered search. A block takes kFilterQueries queries past a piece of their points, and
// lists the points whose scores are under the bar. An `Engine` copies to shared memory and multiplies.
namespace backreel::detail::gpu {

// The smallest span of tiles that holds the points of `warps` warps, which start at a multiple of that.
__device__ inline Span tiles_of_warps(const RingHeader& header, int first_warp, int warps) {
  const Span points = header.points_of_warp[first_warp + (lane_index() % warps)];
  const int end = __reduce_max_sync(kWholeWarp, points.end);
  const int begin = min(__reduce_min_sync(kWholeWarp, points.begin), end);
  return {begin / kPackedTileRows, (end + kPackedTileRows - 1) / kPackedTileRows};
}

template <class Engine>
__device__ void load_tiles(const FilterJob& job, RingHeader& header, int first_query_tile, Span tiles) {
  if (!Engine::takes_part_in_loading()) return;
  const RingShape shape = job.plan.ring;
  const int slices = job.packed_x.slices;
  Ring ring(header, shape);
  if (shape.keeps_queries()) {
    const int bytes = RingShape::kQueryTiles * slices * kSliceBytes;
    Engine::copy(ring.kept_queries(0), job.packed_x.slice(first_query_tile, 0), bytes, header.queries_kept);
    Engine::announce(header.queries_kept, bytes);
  }
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    for (int slice = 0; slice < slices; slice += shape.stage_slices, ring.advance()) {
      const int bytes = min(shape.stage_slices, slices - slice) * kSliceBytes;
      ring.wait_until_emptied();
      Engine::copy(ring.points(), job.packed_y.slice(tile, slice), bytes, ring.filled());
      const int query_tiles = shape.keeps_queries() ? 0 : RingShape::kQueryTiles;
      for (int i = 0; i < query_tiles; ++i) {
        Engine::copy(ring.staged_queries(i), job.packed_x.slice(first_query_tile + i, slice), bytes,
                     ring.filled());
      }
      Engine::announce(ring.filled(), (1 + query_tiles) * bytes);
    }
  }
  Engine::finish_loading();
}

// Takes a tile's stages from the ring, and scores this warp's queries against them if `is_wanted`.
template <class Engine>
__device__ __forceinline__ void score_tile(const FilterJob& job, Ring& ring, int warp, bool is_wanted,
                                           typename Engine::Sums& sums) {
  const RingShape shape = job.plan.ring;
  const int slices = job.packed_x.slices;
  const int query_tile = warp * kWarpQueries / kPackedTileRows;
  const int first_row = (warp / Engine::kWarps * Engine::kWarps) * kWarpQueries % kPackedTileRows;
  int slice = 0;
#pragma unroll 1
  do {
    const uint32_t queries = shape.keeps_queries() ? ring.kept_queries(query_tile) + (slice * kSliceBytes)
                                                   : ring.staged_queries(query_tile);
    ring.wait_until_filled();
    if (is_wanted) {
      Engine::multiply(sums, queries + (first_row * kPackBytes), ring.points(),
                       min(shape.stage_slices, slices - slice), slice > 0);
    }
    __syncwarp();
    if (lane_index() == 0) ring.emptied().arrive();
    ring.advance();
    slice += shape.stage_slices;
  } while (slice < slices);
}

template <class Engine>
__global__ void __launch_bounds__(kFilterThreads, 1) filter(const __grid_constant__ FilterJob job) {
  extern __shared__ __align__(128) char shared_bytes[];
  RingHeader& header = *reinterpret_cast<RingHeader*>(shared_bytes);
  if (threadIdx.x < RingShape::kMostStages) {
    header.filled[threadIdx.x].init(Engine::kLoadingLanes);
    header.emptied[threadIdx.x].init(kScoringWarps);
    if (threadIdx.x == 0) header.queries_kept.init(Engine::kLoadingLanes);
    Engine::publish_barriers();
  }
  const int query_block = blockIdx.x / job.plan.pieces;
  const int piece = blockIdx.x % job.plan.pieces;
  // The shuffle tells the compiler that all lanes have the same value.
  const int warp = from_lane(warp_index(), 0);
  const bool loads = warp == kScoringWarps;
  const int first_query =
      loads ? job.query_count
            : (query_block * kFilterQueries) + (warp * kWarpQueries) + (lane_index() / kQueryLanes);
  const auto own_query = [&](int q) { return first_query + (q * kWarpQueries / kLaneQueries); };
  ptx::wait_for_previous_kernel();

  Shortlist lists[kLaneQueries] = {{job, own_query(0)}, {job, own_query(1)}};
  Span any = lists[0].points();
  any = {min(any.begin, lists[1].points().begin), max(any.end, lists[1].points().end)};
  any = {__reduce_min_sync(kWholeWarp, any.begin), __reduce_max_sync(kWholeWarp, any.end)};
  if (!loads && lane_index() == 0) header.points_of_warp[warp] = any;
  __syncthreads();

  const Span all_tiles = tiles_of_warps(header, 0, kScoringWarps);
  const int piece_tiles = (all_tiles.end - all_tiles.begin + job.plan.pieces - 1) / job.plan.pieces;
  const int first_tile = all_tiles.begin + (piece * piece_tiles);
  const Span tiles{first_tile, min(first_tile + piece_tiles, all_tiles.end)};
  if (tiles.begin >= tiles.end) return;
  if (loads) return load_tiles<Engine>(job, header, query_block * RingShape::kQueryTiles, tiles);

  const Span wanted = tiles_of_warps(header, warp / Engine::kWarps * Engine::kWarps, Engine::kWarps);
  // The points that are in the batch of every query of the warp.
  Span common{0, job.point_count};
#pragma unroll
  for (const Shortlist& list : lists) {
    if (!list.is_idle())
      common = {max(common.begin, list.points().begin), min(common.end, list.points().end)};
  }
  common = {__reduce_max_sync(kWholeWarp, common.begin), __reduce_min_sync(kWholeWarp, common.end)};

  Ring ring(header, job.plan.ring);
  Sightings sightings[kLaneQueries];
  typename Engine::Sums sums = {};
  if (job.plan.ring.keeps_queries()) header.queries_kept.wait_for_phase(0);
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    const bool is_wanted = tile >= wanted.begin && tile < wanted.end;
    score_tile<Engine>(job, ring, warp, is_wanted, sums);
    if (!is_wanted) continue;
    const int tile_start = tile * kPackedTileRows;
    const int first_point = tile_start + (2 * (lane_index() % kQueryLanes));
    if (tile_start < common.begin || tile_start + kPackedTileRows > common.end) {
#pragma unroll
      for (int q = 0; q < kLaneQueries; ++q) lists[q].hide_strangers(sums, q, first_point);
    }
    const float least[kLaneQueries] = {least_score_of(sums, 0), least_score_of(sums, 1)};
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      if (__any_sync(kWholeWarp, lists[q].admits(least[q]))) {
        lists[q].take(sums, q, first_point, least[q], job.bound, sightings[q]);
      }
    }
  }
  ptx::let_next_kernel_start();

#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) lists[q].share_least_score(job, own_query(q));
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) lists[q].publish(job, own_query(q), sightings[q]);
}

template <class Engine>
void launch_filter(Gpu device, const FilterJob& job, bool starts_early) {
  launch_grid(device,
              {.blocks = divide_up(job.query_count, kFilterQueries) * job.plan.pieces,
               .threads = kFilterThreads,
               .shared_bytes = static_cast<size_t>(job.plan.ring.shared_bytes()),
               .starts_early = starts_early},
              filter<Engine>, job);
}

}  // namespace backreel::detail::gpu
