// The filter on sm_90a: bulk copies and wgmma.
#include "cuda/nearest/filter.cuh"

#include "cuda/nearest/launchers.h"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace backreel::detail::gpu::search {
namespace {

// Four warpgroups share the tensor cores, so that some multiply while the others look at their scores.
struct HopperEngine {
  using Sums = ptx::Accumulator<kPackedTileRows>;
  static constexpr int kWarps = kWarpgroupWarps;
  static constexpr int kLoadingLanes = 1;
  static constexpr int kReleasingLanes = 1;

  __device__ static void publish_barriers() { ptx::fence_proxy_async(); }
  __device__ static bool takes_part_in_loading() { return ptx::elect_one(); }
  __device__ static void copy(uint32_t destination, const char* source, int bytes, ptx::Mbarrier& barrier) {
    ptx::bulk_load(__cvta_shared_to_generic(destination), source, bytes, barrier);
  }
  __device__ static void announce(ptx::Mbarrier& barrier, int bytes) { barrier.arrive_expect_tx(bytes); }
  __device__ static void finish_loading() {}

  __device__ __forceinline__ static void multiply(Sums& sums, uint32_t queries, uint32_t points, int slices,
                                                  bool add) {
    using Operand = ptx::InterleavedOperand<Half, kPackedTileRows>;
    int slice = 0;
#pragma unroll 1
    do {
      ptx::wgmma_group<kPackedTileRows, 1>(sums, Operand{queries}, Operand{points}, slice, add || slice > 0);
    } while (++slice < slices);
    ptx::wgmma_wait_all<kPackedTileRows>(sums);
  }
};

}  // namespace

void launch_hopper_filter(Gpu device, const FilterJob& job) { launch_filter<HopperEngine>(device, job); }

}  // namespace backreel::detail::gpu::search
