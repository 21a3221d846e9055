#pragma once

#include "cuda/nearest/candidates.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/mainloop.cuh"
#include "cuda/nearest/sampled.cuh"
#include "cuda/primitives/launch.cuh"

// The filter: a warp-specialized GEMM whose scores never leave the registers. A block takes up to 256 queries
// and one split of their points. A producer warp streams tiles of 128 points through a pipeline, and each
// consumer warp scores 16 queries against them. `Epilogue` says what is kept of the scores, and `Arch`, from
// sm80/ or sm90/, supplies the copy and MMA instructions.
namespace backreel::detail::gpu::nearest {

template <class Arch, bool OneStage, class Epilogue>
__global__ void __launch_bounds__(kFilterThreads, 1)
    filter_points(int splits, const __grid_constant__ FilterParams filter) {
  extern __shared__ __align__(128) char shared_bytes[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_bytes);
  if (OneStage && filter.plan.skips_zeros) zero_skipped_chunks<Arch>(filter.plan.pipeline, shared_bytes);
  if (threadIdx.x == 0) {
    shared.pipeline.init(Arch::kProducerLanes, kConsumerWarps * Arch::kReleasingLanes);
    shared.queries_full.init(Arch::kProducerLanes);
    Arch::fence_shared_writes();
  }
  __syncthreads();
  const int first_query_tile = blockIdx.x / splits * filter.plan.pipeline.query_tiles;
  const int first_query = first_query_tile * kPackedTileRows;
  const int warp = uniform_warp_index();
  const bool is_producer = warp == kProducerWarp;
  if (!Epilogue::kWaitsForItself) ptx::pdl_wait();

  if (is_producer) load_resident_queries<Arch>(filter, shared, first_query_tile);
  // With one batch the producer need not wait to learn its tiles.
  const bool is_one_batch = filter.points.batches == nullptr;
  if (!is_producer || !is_one_batch) {
    load_block_queries<Epilogue>(filter, first_query, warp, !is_one_batch, shared);
  }
  const PointRange points = is_one_batch ? Epilogue::points_to_score(filter, {0, filter.points.count})
                                         : lane_points<kMaxBlockQueries>(shared.queries);
  const PointRange tiles = covering_tiles(points).split(blockIdx.x % splits, splits);
  if (is_producer) return produce<Arch>(filter, shared, first_query_tile, tiles);

  typename Epilogue::LocalMemory local;
  Epilogue epilogue({filter, shared, first_query, warp}, local);
  mainloop<Arch, OneStage>(filter, shared, warp, tiles, epilogue);
  ptx::pdl_launch_dependents();
  epilogue.finish();
}

template <class Arch>
void launch_filter(Gpu device, const FilterParams& filter, FilterPass pass) {
  const PipelineShape shape = filter.plan.pipeline;
  const auto launch = [&]<class Epilogue>(int splits) {
    launch_grid(device,
                {.blocks = divide_up(filter.query_count, shape.block_queries()) * splits,
                 .threads = kFilterThreads,
                 .shared_bytes = static_cast<size_t>(shape.shared_bytes()),
                 .pdl = true},
                shape.has_one_stage_tiles() ? filter_points<Arch, true, Epilogue>
                                            : filter_points<Arch, false, Epilogue>,
                splits, filter);
  };
  switch (pass) {
    case FilterPass::nearest: return launch.template operator()<NearestEpilogue>(filter.plan.splits);
    case FilterPass::minima: return launch.template operator()<MinimaEpilogue>(filter.sample.splits);
    case FilterPass::hits: return launch.template operator()<HitsEpilogue>(filter.plan.splits);
  }
}

}  // namespace backreel::detail::gpu::nearest
