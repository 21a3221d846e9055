// The filter on any supported GPU: the whole producer warp issues cp.async, and consumers run mma.sync.
#include "cuda/nearest/filter.cuh"

namespace backreel::detail::gpu::nearest {
namespace {

struct Sm80 {
  using Accumulator = float[kLaneQueries * kLaneScores];
  static constexpr int kMmaWarps = 1;
  static constexpr int kProducerLanes = kWarpThreads;
  static constexpr int kReleasingLanes = kWarpThreads;

  __device__ static void fence_shared_writes() {}
  __device__ static bool is_producer_lane() { return true; }
  __device__ static void copy(uint32_t destination, const char* source, int bytes, ptx::Mbarrier& /*full*/) {
#pragma unroll 8
    for (int done = lane_index() * kPackBytes; done < bytes; done += kWarpThreads * kPackBytes) {
      ptx::cp_async(destination + done, source + done, kPackBytes);
    }
  }
  __device__ static void commit(ptx::Mbarrier& full, int /*bytes*/) { full.arrive_after_cp_async(); }
  __device__ static void producer_tail() {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  __device__ __forceinline__ static void mma(Accumulator& acc, uint32_t queries, uint32_t points, int slices,
                                             bool accumulate) {
    constexpr int kFragmentRows = 16;
    if (!accumulate) {
#pragma unroll
      for (float& score : acc) score = 0;
    }
    const int lane_offset =
        (lane_index() / kFragmentRows * kChunkStride) + (lane_index() % kFragmentRows * kPackBytes);
#pragma unroll 1
    for (int offset = lane_offset; offset < slices * kSliceBytes; offset += kSliceBytes) {
      const ptx::Fragment x = ptx::ldmatrix<false>(queries + offset);
#pragma unroll
      for (int row = 0; row < kPackedTileRows; row += kFragmentRows) {
        const ptx::Fragment y = ptx::ldmatrix<false>(points + offset + (row * kPackBytes));
        ptx::mma_sync<Half>(&acc[row / 2], x, y.registers[0], y.registers[2]);
        ptx::mma_sync<Half>(&acc[(row / 2) + 4], x, y.registers[1], y.registers[3]);
      }
    }
  }
};

}  // namespace

void launch_portable_filter(Gpu device, const FilterParams& filter, FilterPass pass) {
  launch_filter<Sm80>(device, filter, pass);
}

}  // namespace backreel::detail::gpu::nearest
