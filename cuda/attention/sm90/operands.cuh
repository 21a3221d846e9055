#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/primitives/sm90/heads_map.h"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"
#include "ops/attention/attention_params.h"

// How attention's tiles come by TMA, and are read by wgmma.
namespace backreel::detail::gpu::attention_sm90 {

using namespace attention_parts;

constexpr int kBoxColumns = kSwizzleBytes / 2;

// Rows of `Width` elements in shared memory, as a swizzled box for each 64 columns.
template <class T, int Rows, int Width>
struct alignas(kTileAlignment) Boxes {
  using Box = TmaTile<T, Rows>;
  static constexpr int kCount = Width / kBoxColumns;

  std::byte boxes[kCount][Box::kBytes];

  __device__ void load(const HeadsMap& from, const HeadsPlace& at, ptx::Mbarrier& barrier) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      ptx::tma_load(boxes[i], from.map, at.coordinates(from.tokens, i * kBoxColumns), barrier);
    }
  }

  __device__ uint32_t address(int box = 0, int row = 0) const {
    return ptx::shared_address(boxes) + (box * Box::kBytes) + (row * kSwizzleBytes);
  }
  // As an operand whose K is the width, or the rows.
  __device__ ptx::LongOperand<Box> along_width(int first_row = 0) const { return {{address(0, first_row)}}; }
  __device__ ptx::SwizzledOperand<Box, ptx::Major::mn> along_rows(int first_box = 0) const {
    return {address(first_box)};
  }

  // Once a warpgroup has no more use for its 64 rows, each of its warps can stage a result in a quarter of
  // them.
  __device__ SharedTile<T, Width> staging(int warp) const {
    const int line = warp % kWarpgroupWarps * kStep * kCount;
    return {address(line / ptx::kWgmmaM, (warp / kWarpgroupWarps * ptx::kWgmmaM) + (line % ptx::kWgmmaM))};
  }
};

// A warp's accumulator as the left operand of the next GEMM.
template <class T, int Columns>
__device__ __forceinline__ ptx::RegisterOperand<T, Columns / kStep> rounded(
    Accumulator<kStep, Columns>& values) {
  ptx::RegisterOperand<T, Columns / kStep> operand;
#pragma unroll
  for (int i = 0; i < operand.kSlices; ++i) operand.slices[i] = values.template rounded<T>(0, i * kStep);
  return operand;
}

}  // namespace backreel::detail::gpu::attention_sm90
