#pragma once

#include "cuda/nearest/mainloop.cuh"
#include "cuda/primitives/launch.cuh"

// Step 3 of a filtered search: a warp-specialized GEMM that keeps only the points whose scores pass a
// threshold. A block takes up to 256 queries and one split of their points. A producer warp streams tiles of
// 128 points through a pipeline, and each consumer warp scores 16 queries against them. `Arch`, from sm80/ or
// sm90/, supplies the copy and MMA instructions.
namespace backreel::detail::gpu::nearest {

template <class Arch, bool OneStage>
__global__ void __launch_bounds__(kFilterThreads, 1)
    filter_points(const __grid_constant__ FilterParams filter) {
  extern __shared__ __align__(128) char shared_bytes[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.pipeline.init(Arch::kProducerLanes, kConsumerWarps * Arch::kReleasingLanes);
    shared.queries_full.init(Arch::kProducerLanes);
    Arch::fence_barrier_init();
  }
  __syncthreads();
  const int first_query_tile = blockIdx.x / filter.plan.splits * filter.plan.pipeline.query_tiles;
  const int first_query = first_query_tile * kPackedTileRows;
  const int warp = uniform_warp_index();
  const bool is_producer = warp == kProducerWarp;
  ptx::pdl_wait();

  if (is_producer) load_resident_queries<Arch>(filter, shared, first_query_tile);
  load_block_queries(filter, first_query, warp, shared);
  const PointRange tiles =
      tile_union<kMaxBlockQueries>(shared.queries).split(blockIdx.x % filter.plan.splits, filter.plan.splits);
  if (is_producer) return produce<Arch>(filter, shared, first_query_tile, tiles);

  CandidateList lists[kLaneQueries] = {CandidateList(shared.queries[query_in_block(warp, 0)]),
                                       CandidateList(shared.queries[query_in_block(warp, 1)])};
  TileHits hits[kLaneQueries];
  mainloop<Arch, OneStage>(filter, shared, warp, tiles, lists, hits);
  ptx::pdl_launch_dependents();

  // Epilogue: write the candidates out. Each step waits for memory, so both queries take it together.
  const auto own_query = [&](int q) { return first_query + query_in_block(warp, q); };
  float thresholds[kLaneQueries];
  CandidateList::Reservation reservations[kLaneQueries];
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) thresholds[q] = lists[q].share_threshold(filter, own_query(q));
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) {
    reservations[q] = lists[q].reserve_slots(filter, own_query(q), thresholds[q], hits[q]);
  }
#pragma unroll
  for (int q = 0; q < kLaneQueries; ++q) lists[q].store(filter, own_query(q), reservations[q], hits[q]);
}

template <class Arch>
void launch_filter(Gpu device, const FilterParams& filter) {
  const PipelineShape shape = filter.plan.pipeline;
  const bool one_stage = shape.resident_slices == shape.stage_slices;
  launch_grid(device,
              {.blocks = divide_up(filter.query_count, shape.block_queries()) * filter.plan.splits,
               .threads = kFilterThreads,
               .shared_bytes = static_cast<size_t>(shape.shared_bytes()),
               .pdl = true},
              one_stage ? filter_points<Arch, true> : filter_points<Arch, false>, filter);
}

}  // namespace backreel::detail::gpu::nearest
