// The filter on sm_90a: one producer thread issues TMA bulk copies, and consumer warpgroups run wgmma.
#include "cuda/nearest/filter.cuh"

#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace backreel::detail::gpu::nearest {
namespace {

// Four warpgroups share the tensor cores, so some run wgmma while the others scan their scores.
struct Sm90 {
  using Accumulator = ptx::Accumulator<kPackedTileRows>;
  static constexpr int kMmaWarps = kWarpgroupWarps;  // That issue one MMA together.
  static constexpr int kProducerLanes = 1;
  static constexpr int kReleasingLanes = 1;

  __device__ static void fence_shared_writes() { ptx::fence_proxy_async(); }
  __device__ static bool is_producer_lane() { return ptx::elect_one(); }
  __device__ static void copy(uint32_t destination, const char* source, int bytes, ptx::Mbarrier& full) {
    ptx::bulk_load(__cvta_shared_to_generic(destination), source, bytes, full);
  }
  __device__ static void commit(ptx::Mbarrier& full, int bytes) { full.arrive_expect_tx(bytes); }
  __device__ static void producer_tail() {}

  __device__ __forceinline__ static void mma(Accumulator& acc, uint32_t queries, uint32_t points, int slices,
                                             bool accumulate) {
    using Operand = ptx::InterleavedOperand<Half, kPackedTileRows>;
    int slice = 0;
#pragma unroll 1
    do {
      ptx::wgmma_group<kPackedTileRows, 1>(acc, Operand{queries}, Operand{points}, slice,
                                           accumulate || slice > 0);
    } while (++slice < slices);
    ptx::wgmma_wait_for<kPackedTileRows>(acc);
  }
};

}  // namespace

void launch_hopper_filter(Gpu device, const FilterParams& filter, FilterPass pass) {
  launch_filter<Sm90>(device, filter, pass);
}

}  // namespace backreel::detail::gpu::nearest
