#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/gemm/sm90/producer.cuh"
#include "cuda/gemm/sm90/scheduler.cuh"

// Grouped GEMM on sm_90a: a persistent, warp-specialized kernel, with one block to an SM, in clusters of two.
// A cluster takes one tile at a time. In each block a producer thread fills a pipeline by TMA, and two
// consumer warpgroups run the mainloop and the epilogue. docs/internals/hopper-gmm.md has the design.
namespace backreel::detail::gpu {
namespace gemm_sm90 {

constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kProducerWarp = kConsumerWarps;
constexpr int kSchedulerWarp = kProducerWarp + 1;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;

template <class T, ptx::Major BOrder, class Epilogue>
__device__ __forceinline__ void consume(const Params& params, SharedStorage& shared, int warpgroup) {
  Epilogue epilogue(params, shared, warpgroup);
  Mainloop<T, BOrder, Epilogue> mainloop(shared, warpgroup, epilogue);
  Accumulator accumulator = {};
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    const Tile& tile = shared.wait_for_tile(queue);
    if (tile.rows == 0) break;
    mainloop.run(tile, accumulator);
    epilogue.begin(tile, accumulator);
  }
  epilogue.finish();
}

// BOrder is that of the M-grouped GEMM's b.
template <class T, ptx::Major BOrder, class Epilogue>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    gmm_hopper(const __grid_constant__ Params params) {
  extern __shared__ SharedStorage dynamic_shared[];
  SharedStorage& shared = dynamic_shared[0];
  const int warp = uniform_warp_index();
  if (warp == 0) prefetch_at_start(params);
  if (warp == kProducerWarp && ptx::elect_one()) shared.init_barriers();
  __syncthreads();
  ptx::cluster_sync_relaxed();
  ptx::pdl_launch_dependents();

  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume<T, BOrder, Epilogue>(params, shared, warp / kWarpgroupWarps);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    ptx::pdl_wait();  // Consumers need none, since they do nothing until these warps give them a tile.
    if (warp == kProducerWarp) {
      if (ptx::elect_one()) produce<T, BOrder>(params, shared);
      __syncwarp();
    } else if (warp == kSchedulerWarp && ptx::cluster_rank() == kSchedulerRank) {
      schedule_tiles(params, shared);
    }
  }
  ptx::cluster_sync_relaxed();  // Until here the other block may address this one's shared memory.
}

}  // namespace gemm_sm90

template <class T, bool BIsKMajor>
void launch_hopper_gmm(Gpu device, const GmmLaunch& launch) {
  using namespace gemm_sm90;
  constexpr ptx::Major kBOrder = BIsKMajor ? ptx::Major::k : ptx::Major::mn;
  const Params params(device, launch);
  const Grid grid{.blocks = params.clusters * kClusterBlocks,
                  .threads = kThreads,
                  .shared_bytes = sizeof(SharedStorage),
                  .pdl = true};
  const auto launch_with = [&]<class Function>(Function) {
    launch_grid(device, grid, gmm_hopper<T, kBOrder, StoreEpilogue<T, Function>>, params);
  };
  if constexpr (std::is_same_v<T, BFloat16>) {
    std::visit(launch_with, launch.primary().activation);
  } else {
    launch_with(Identity{});
  }
}

}  // namespace backreel::detail::gpu
