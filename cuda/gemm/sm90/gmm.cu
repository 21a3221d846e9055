#include "core/kernels/visit_dtype.h"
#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/gemm/sm90/prefetch.cuh"
#include "cuda/gemm/sm90/producer.cuh"
#include "cuda/gemm/sm90/scheduler.cuh"

// Grouped matmul on sm_90a. The grid is a fixed set of two-block clusters, one block to a multiprocessor. In
// each block one thread streams boxes into a ring of stages, and two warpgroups multiply them.
namespace backreel::detail::gpu {
namespace hopper {
namespace {

constexpr int kThreads = kConsumerThreads + ptx::kWarpgroupThreads;
constexpr int kLoaderWarp = kConsumerWarps;
constexpr int kSchedulerWarp = kLoaderWarp + 1;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;

template <class T, bool BIsColumnMajor>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    gmm_hopper(const __grid_constant__ Job job) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  const int warp = uniform_warp_index();
  if (warp == 0) warm_up_caches(job);
  if (warp == kLoaderWarp && ptx::is_elected_lane()) shared.init_barriers();
  __syncthreads();
  ptx::sync_cluster();
  ptx::pdl_launch_dependents();

  if (warp < kConsumerWarps) {
    ptx::claim_registers<kConsumerRegisters>();
    Consumer<T, BIsColumnMajor>(job, shared, warp / kWarpgroupWarps).run();
  } else {
    ptx::keep_only_registers<kProducerRegisters>();
    ptx::pdl_wait();  // The consumers wait for these warps.
    if (warp == kLoaderWarp) {
      if (ptx::is_elected_lane()) load_tiles<T, BIsColumnMajor>(job, shared);
      __syncwarp();
    } else if (warp == kSchedulerWarp && ptx::rank_in_cluster() == kSchedulerRank) {
      announce_tiles(job, shared);
    }
  }
  ptx::sync_cluster();  // Until here the other block may address this one's shared memory.
}

}  // namespace
}  // namespace hopper

void launch_hopper_gmm(Gpu device, const GmmProducts& products) {
  using namespace hopper;
  const Job job(device, products);
  const Grid grid{.blocks = job.clusters * kClusterBlocks,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared),
                  .pdl = true};
  const bool b_is_column_major = job.has_rows && products.by_rows->b.column_major;
  visit_among<BFloat16, Half, float>(products.either().dtype, [&]<class T>() {
    launch_grid(device, grid, b_is_column_major ? gmm_hopper<T, true> : gmm_hopper<T, false>, job);
  });
}

}  // namespace backreel::detail::gpu
