#pragma once

#include "cuda/nearest/shared_storage.cuh"

// The warp that fills the filter's shared memory.
namespace backreel::detail::gpu::search {

// Its first job, which needs nothing from the others.
template <class Engine>
__device__ void load_kept_queries(const FilterJob& job, RingHeader& header, int first_query_tile) {
  const RingShape shape = job.plan.ring;
  if (!shape.keeps_queries() || !Engine::takes_part_in_loading()) return;
  Engine::copy(PointRing(header, shape).place_of_query(0), job.packed_x.slice(first_query_tile, 0),
               shape.kept_bytes(), header.queries_kept);
  Engine::announce(header.queries_kept, shape.kept_bytes());
}

template <class Engine>
__device__ void load_tiles(const FilterJob& job, RingHeader& header, int first_query_tile, PointRange tiles) {
  if (!Engine::takes_part_in_loading()) return;
  const RingShape shape = job.plan.ring;
  const int slices = job.packed_x.slices;
  PointRing ring(header, shape);
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    for (int slice = 0; slice < slices; slice += shape.stage_slices, ring.advance()) {
      const int bytes = min(shape.stage_slices, slices - slice) * kSliceBytes;
      ptx::Mbarrier& full = ring.producer_acquire();
      Engine::copy(ring.points(), job.packed_y.slice(tile, slice), bytes, full);
      for (int i = 0; i < shape.staged_query_tiles(); ++i) {
        Engine::copy(ring.points() + ring.place_of_query(i * kPackedTileRows),
                     job.packed_x.slice(first_query_tile + i, slice), bytes, full);
      }
      Engine::announce(full, (1 + shape.staged_query_tiles()) * bytes);
    }
  }
  Engine::finish_loading();
}

}  // namespace backreel::detail::gpu::search
