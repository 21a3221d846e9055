#pragma once

#include "cuda/nearest/block_queries.cuh"
#include "cuda/nearest/candidates.cuh"
#include "cuda/nearest/producer.cuh"
#include "cuda/primitives/launch.cuh"

// The third step of a filtered search. A block takes some queries past a piece of their points, and
// lists the points whose scores are under the bar. An `Engine` copies to shared memory and multiplies.
namespace backreel::detail::gpu::search {

// Takes a tile's stages from the ring, and scores a warp's queries against them. Few features leave so little
// to do for a tile that counting its stages would show, hence `IsShallow`.
template <class Engine, bool IsShallow>
__device__ __forceinline__ void score_tile(const FilterJob& job, PointRing& ring, uint32_t own_queries,
                                           typename Engine::Sums& sums) {
  const RingShape shape = job.plan.ring;
  const int slices = job.packed_x.slices;
  int slice = 0;
#pragma unroll 1
  do {
    const uint32_t queries = IsShallow || shape.keeps_queries() ? own_queries + (slice * kSliceBytes)
                                                                : own_queries + ring.points();
    ring.consumer_wait();
    Engine::multiply(sums, queries, ring.points(),
                     IsShallow ? slices : min(shape.stage_slices, slices - slice), slice > 0);
    ring.consumer_release<Engine::kReleasingLanes>();
    slice += shape.stage_slices;
  } while (!IsShallow && slice < slices);
}

// For tiles that only other warps want.
template <class Engine>
__device__ void pass_tiles(const FilterJob& job, PointRing& ring, int tiles) {
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll 1
    for (int slice = 0; slice < job.packed_x.slices; slice += job.plan.ring.stage_slices) {
      ring.consumer_wait();
      ring.consumer_release<Engine::kReleasingLanes>();
    }
  }
}

// Most tiles hold nothing under any bar, and cost only their least scores.
template <class Engine, bool IsShallow>
__device__ __forceinline__ void sweep(const FilterJob& job, RingHeader& header, int warp, PointRange tiles,
                                      Shortlist (&lists)[kLaneQueries],
                                      Sightings (&sightings)[kLaneQueries]) {
  const int first_warp = warp & -Engine::kWarps;
  const PointRange wanted =
      tiles_of_any<Engine::kWarps * kWarpQueries>(&header.queries[first_warp * kWarpQueries]);
  const int begin = min(max(wanted.begin, tiles.begin), tiles.end);
  const int end = max(min(wanted.end, tiles.end), begin);
  const PointRange common = tiles_of_all(&header.queries[warp * kWarpQueries], job.point_count);
  PointRing ring(header, job.plan.ring);
  // The shuffle keeps the compiler from working this out again for every tile.
  const uint32_t own_queries = warp_shuffle(ring.place_of_query(first_warp * kWarpQueries), 0);
  typename Engine::Sums sums = {};
  if (job.plan.ring.keeps_queries()) header.queries_kept.wait(0);

  pass_tiles<Engine>(job, ring, begin - tiles.begin);
  for (int tile = begin; tile < end; ++tile) {
    score_tile<Engine, IsShallow>(job, ring, own_queries, sums);
    if (tile < common.begin || tile >= common.end) {
#pragma unroll
      for (int q = 0; q < kLaneQueries; ++q) {
        hide_strangers(sums, q, tile, header.queries[own_place(warp, q)].points);
      }
    }
    const float least[kLaneQueries] = {least_score_of(sums, 0), least_score_of(sums, 1)};
    if (!__any_sync(kFullMask, lists[0].admits(least[0]) || lists[1].admits(least[1]))) continue;
#pragma unroll
    for (int q = 0; q < kLaneQueries; ++q) {
      if (__any_sync(kFullMask, lists[q].admits(least[q]))) {
        lists[q].take(sums, q, header.queries[own_place(warp, q)], tile, least[q], job.bound, sightings[q]);
      }
    }
  }
  pass_tiles<Engine>(job, ring, tiles.end - end);
}

template <class Engine, bool IsShallow>
__global__ void __launch_bounds__(kFilterThreads, 1) filter(const __grid_constant__ FilterJob job) {
  extern __shared__ __align__(128) char shared_bytes[];
  RingHeader& header = *reinterpret_cast<RingHeader*>(shared_bytes);
  if (threadIdx.x == 0) {
    header.pipeline.init(Engine::kLoadingLanes, kScoringWarps * Engine::kReleasingLanes);
    header.queries_kept.init(Engine::kLoadingLanes);
    Engine::publish_barriers();
  }
  __syncthreads();
  const int first_query_tile = blockIdx.x / job.plan.pieces * job.plan.ring.query_tiles;
  const int first_query = first_query_tile * kPackedTileRows;
  // The shuffle tells the compiler that all lanes have the same value.
  const int warp = warp_shuffle(warp_index(), 0);
  const bool loads = warp == kScoringWarps;
  ptx::pdl_wait();

  if (loads) load_kept_queries<Engine>(job, header, first_query_tile);
  describe_queries(job, first_query, warp, header);
  const PointRange tiles =
      tiles_of_any<kMaxBlockQueries>(header.queries).piece(blockIdx.x % job.plan.pieces, job.plan.pieces);
  if (loads) return load_tiles<Engine>(job, header, first_query_tile, tiles);

  Shortlist lists[kLaneQueries] = {Shortlist(header.queries[own_place(warp, 0)]),
                                   Shortlist(header.queries[own_place(warp, 1)])};
  Sightings sightings[kLaneQueries];
  sweep<Engine, IsShallow>(job, header, warp, tiles, lists, sightings);
  ptx::pdl_launch_dependents();

  // Each step waits for memory, so both queries take it together.
  const auto own_query = [&](int q) { return first_query + own_place(warp, q); };
  float shared_bars[kLaneQueries];
  Shortlist::Claim claims[kLaneQueries];
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) shared_bars[q] = lists[q].share_bar(job, own_query(q));
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) {
    claims[q] = lists[q].claim_slots(job, own_query(q), shared_bars[q], sightings[q]);
  }
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) lists[q].publish(job, own_query(q), claims[q], sightings[q]);
}

template <class Engine>
void launch_filter(Gpu device, const FilterJob& job) {
  const RingShape ring = job.plan.ring;
  const bool is_shallow = ring.kept_slices == ring.stage_slices;
  launch_grid(device,
              {.blocks = divide_up(job.query_count, ring.block_queries()) * job.plan.pieces,
               .threads = kFilterThreads,
               .shared_bytes = static_cast<size_t>(ring.shared_bytes()),
               .pdl = true},
              is_shallow ? filter<Engine, true> : filter<Engine, false>, job);
}

}  // namespace backreel::detail::gpu::search
