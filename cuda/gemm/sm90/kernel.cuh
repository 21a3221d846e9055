#pragma once

#include "cuda/gemm/sm90/gather.cuh"
#include "cuda/gemm/sm90/producer.cuh"
#include "cuda/gemm/sm90/scheduler.cuh"

// Grouped GEMM on sm_90a: a persistent, warp-specialized kernel, with one block to an SM, in clusters of two.
// A cluster takes one tile at a time. In each block the producers fill a pipeline, and two consumer
// warpgroups run the mainloop and the epilogue. docs/internals/hopper-gmm.md has the design.
//
// The kernel's argument, a `Gemm`, says what it computes. It derives from Persistent, and has:
//   Element, Mainloop, Epilogue;
//   kGathers                       whether the rows of `b` are gathered by cp.async, and not loaded by TMA;
//   MGrouped, KGrouped             the TileLayout of each kind of tile, the same if there is one kind;
//   schedule                       which cuts the groups into tiles;
//   prefetch_at_start()            for one thread of each block;
//   map_of_a, coordinates_of_a     where a box of `a` lies, and the same for `b`, or else `gathered`.
namespace backreel::detail::gpu::gemm_sm90 {

constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kProducerWarp = kConsumerWarps;
constexpr int kSchedulerWarp = kProducerWarp + 1;
constexpr int kFirstGatherWarp = kSchedulerWarp + 1;

// A gather of new rows at each step gains from more addresses in flight, and its epilogue can spare the
// registers.
template <class Gemm>
constexpr int kProducerRegisters = Gemm::kGathers && Gemm::MGrouped::kB == ptx::Major::mn ? 56 : 40;
template <class Gemm>
constexpr int kConsumerRegisters = consumer_registers(kConsumers, kProducerRegisters<Gemm>);

template <class Gemm>
__device__ __forceinline__ void consume(const Gemm& gemm, SharedStorage& shared, int warpgroup) {
  typename Gemm::Epilogue epilogue(gemm, shared, warpgroup);
  typename Gemm::Mainloop mainloop(shared, warpgroup, epilogue);
  Accumulator accumulator = {};
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    const Tile& tile = shared.wait_for_tile(queue);
    if (tile.rows == 0) break;
    mainloop.run(tile, accumulator);
    epilogue.begin(tile, accumulator);
  }
  epilogue.finish();
}

template <class Gemm>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    gemm_hopper(const __grid_constant__ Gemm gemm) {
  extern __shared__ SharedStorage dynamic_shared[];
  SharedStorage& shared = dynamic_shared[0];
  const int warp = uniform_warp_index();
  if (warp == 0) prefetch_at_start(gemm);
  if (warp == kProducerWarp && ptx::elect_one()) shared.init_barriers(Gemm::kGathers);
  __syncthreads();
  ptx::cluster_sync_relaxed();
  ptx::pdl_launch_dependents();

  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters<Gemm>>();
    consume(gemm, shared, warp / kWarpgroupWarps);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters<Gemm>>();
    ptx::pdl_wait();  // Consumers need none, since they do nothing until these warps give them a tile.
    if (warp == kProducerWarp) {
      if (ptx::elect_one()) produce(gemm, shared);
      __syncwarp();
    } else if (warp == kSchedulerWarp) {
      if (ptx::cluster_rank() == kSchedulerRank) schedule_tiles(gemm, shared);
    } else if constexpr (Gemm::kGathers) {
      gather(gemm, shared, warp - kFirstGatherWarp);
    }
  }
  ptx::cluster_sync_relaxed();  // Until here the other block may address this one's shared memory.
}

template <class Gemm>
void launch_gemm(Gpu device, const Gemm& gemm) {
  const Grid grid{.blocks = gemm.clusters * kClusterBlocks,
                  .threads = kThreads,
                  .shared_bytes = sizeof(SharedStorage),
                  .pdl = true};
  launch_grid(device, grid, gemm_hopper<Gemm>, gemm);
}

}  // namespace backreel::detail::gpu::gemm_sm90
