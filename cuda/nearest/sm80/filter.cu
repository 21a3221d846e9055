// The filter on any supported GPU: cp.async and mma.sync.
#include "cuda/nearest/filter.cuh"

#include "cuda/nearest/launchers.h"

namespace backreel::detail::gpu::search {
namespace {

struct PortableEngine {
  using Sums = float[kLaneQueries * kLaneScores];
  static constexpr int kWarps = 1;
  static constexpr int kLoadingLanes = kWarpThreads;
  static constexpr int kReleasingLanes = kWarpThreads;

  __device__ static void publish_barriers() {}
  __device__ static bool takes_part_in_loading() { return true; }
  __device__ static void copy(uint32_t destination, const char* source, int bytes,
                              ptx::Mbarrier& /*barrier*/) {
#pragma unroll 8
    for (int done = lane_index() * kPackBytes; done < bytes; done += kWarpThreads * kPackBytes) {
      ptx::cp_async(destination + done, source + done, kPackBytes);
    }
  }
  __device__ static void announce(ptx::Mbarrier& barrier, int /*bytes*/) { barrier.arrive_after_cp_async(); }
  __device__ static void finish_loading() {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  __device__ __forceinline__ static void multiply(Sums& sums, uint32_t queries, uint32_t points, int slices,
                                                  bool add) {
    constexpr int kFragmentRows = 16;
    if (!add) {
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    const int lane_offset =
        (lane_index() / kFragmentRows * kOctetRowsBytes) + (lane_index() % kFragmentRows * kPackBytes);
#pragma unroll 1
    for (int offset = lane_offset; offset < slices * kSliceBytes; offset += kSliceBytes) {
      const ptx::Fragment x = ptx::ldmatrix<false>(queries + offset);
#pragma unroll
      for (int row = 0; row < kPackedTileRows; row += kFragmentRows) {
        const ptx::Fragment y = ptx::ldmatrix<false>(points + offset + (row * kPackBytes));
        ptx::mma_sync<Half>(&sums[row / 2], x, y.registers[0], y.registers[2]);
        ptx::mma_sync<Half>(&sums[(row / 2) + 4], x, y.registers[1], y.registers[3]);
      }
    }
  }
};

}  // namespace

void launch_portable_filter(Gpu device, const FilterJob& job) { launch_filter<PortableEngine>(device, job); }

}  // namespace backreel::detail::gpu::search
