#pragma once

#include "cuda/nearest/scores.cuh"

// The filter's mainloop: first the producer's side of the pipeline, then the consumers'.
namespace backreel::detail::gpu::nearest {

// Called by the whole block, before a barrier.
template <class Arch>
__device__ void zero_skipped_chunks(const PipelineShape shape, char* shared_bytes) {
#pragma unroll 1
  for (int i = threadIdx.x; i < shape.stages * kPackedTileRows; i += kFilterThreads) {
    const int stage_end = PipelineShape::kHeaderBytes + shape.resident_bytes() +
                          (((i / kPackedTileRows) + 1) * shape.stage_bytes());
    reinterpret_cast<uint4*>(shared_bytes + stage_end - kSliceBytes)[i % kPackedTileRows] = {};
  }
  Arch::fence_shared_writes();
}

// It depends on no other warp, so it goes first.
template <class Arch>
__device__ void load_resident_queries(const FilterParams& filter, SharedStorage& shared,
                                      int first_query_tile) {
  const PipelineShape shape = filter.plan.pipeline;
  if (!shape.has_resident_queries() || !Arch::is_producer_lane()) return;
  Arch::copy(StageCursor(shared, shape).query_address(0), filter.packed_x.slice(first_query_tile, 0),
             shape.resident_bytes(), shared.queries_full);
  Arch::commit(shared.queries_full, shape.resident_bytes());
}

template <class Arch>
__device__ void produce(const FilterParams& filter, SharedStorage& shared, int first_query_tile,
                        PointRange tiles) {
  if (!Arch::is_producer_lane()) return;
  const PipelineShape shape = filter.plan.pipeline;
  const int slices = filter.packed_x.slices;
  StageCursor stage(shared, shape);
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    for (int slice = 0; slice < slices; slice += shape.stage_slices, stage.advance()) {
      const int bytes = min(shape.stage_slices, slices - slice) * kSliceBytes;
      ptx::Mbarrier& full = stage.producer_acquire();
      if (filter.plan.skips_zeros) {
        const char* points = filter.points.rows.slice(tile, 0);
        Arch::copy(stage.points(), points, bytes - kSliceBytes, full);
        Arch::copy(stage.points() + bytes - kChunkStride, points + bytes - kChunkStride, kChunkStride, full);
        Arch::commit(full, bytes - kChunkStride);
        continue;
      }
      Arch::copy(stage.points(), filter.points.rows.slice(tile, slice), bytes, full);
      for (int i = 0; i < shape.staged_query_tiles(); ++i) {
        Arch::copy(stage.points() + stage.query_address(i * kPackedTileRows),
                   filter.packed_x.slice(first_query_tile + i, slice), bytes, full);
      }
      Arch::commit(full, (1 + shape.staged_query_tiles()) * bytes);
    }
  }
  Arch::producer_tail();
}

// Scores a warp's queries against one tile. With few features a tile is so little work that the loop over its
// stages would show, so `OneStage` compiles that out, for resident queries and one stage to a tile.
template <class Arch, bool OneStage>
__device__ __forceinline__ void score_tile(const FilterParams& filter, StageCursor& stage,
                                           uint32_t warp_queries, typename Arch::Accumulator& acc) {
  const PipelineShape shape = filter.plan.pipeline;
  const int slices = filter.packed_x.slices;
  int slice = 0;
#pragma unroll 1
  do {
    const uint32_t queries = OneStage || shape.has_resident_queries() ? warp_queries + (slice * kSliceBytes)
                                                                      : warp_queries + stage.points();
    stage.consumer_wait();
    Arch::mma(acc, queries, stage.points(), OneStage ? slices : min(shape.stage_slices, slices - slice),
              slice > 0);
    stage.consumer_release<Arch::kReleasingLanes>();
    slice += shape.stage_slices;
  } while (!OneStage && slice < slices);
}

// Releases the stages of tiles that only other warps need.
template <class Arch>
__device__ void skip_tiles(const FilterParams& filter, StageCursor& stage, int tiles) {
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll 1
    for (int slice = 0; slice < filter.packed_x.slices; slice += filter.plan.pipeline.stage_slices) {
      stage.consumer_wait();
      stage.consumer_release<Arch::kReleasingLanes>();
    }
  }
}

template <class Arch, bool OneStage, class Epilogue>
__device__ __forceinline__ void mainloop(const FilterParams& filter, SharedStorage& shared, int warp,
                                         PointRange tiles, Epilogue& epilogue) {
  const int first_warp = warp & -Arch::kMmaWarps;
  const PointRange needed =
      covering_tiles(lane_points<Arch::kMmaWarps * kWarpQueries>(&shared.queries[first_warp * kWarpQueries]));
  const int begin = min(max(needed.begin, tiles.begin), tiles.end);
  const int end = max(min(needed.end, tiles.end), begin);
  const PointRange unmasked = tile_intersection(&shared.queries[warp * kWarpQueries], filter.points.count);
  StageCursor stage(shared, filter.plan.pipeline);
  // The shuffle keeps the compiler from recomputing this for every tile.
  const uint32_t warp_queries = warp_shuffle(stage.query_address(first_warp * kWarpQueries), 0);
  typename Arch::Accumulator acc = {};
  if (filter.plan.pipeline.has_resident_queries()) shared.queries_full.wait(0);

  skip_tiles<Arch>(filter, stage, begin - tiles.begin);
  for (int tile = begin; tile < end; ++tile) {
    score_tile<Arch, OneStage>(filter, stage, warp_queries, acc);
    if (tile < unmasked.begin || tile >= unmasked.end) {
#pragma unroll
      for (int q = 0; q < kLaneQueries; ++q) {
        mask_other_batches(acc, q, tile, shared.queries[query_in_block(warp, q)].points);
      }
    }
    epilogue.take_tile(acc, tile);
  }
  skip_tiles<Arch>(filter, stage, tiles.end - end);
}

}  // namespace backreel::detail::gpu::nearest
