#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

// A TF32 wgmma reads only K-major operands from shared memory. So an N-major b goes by way of registers, and
// an M-major a is transposed in place.
//
// Where both are done, each slice of K is reordered, even ones first. That changes no product, and spares the
// loads of b their bank conflicts.
namespace backreel::detail::gpu::gemm_sm90 {

// A whole warp calls it.
__device__ inline void transpose_box_evens_first(std::byte* box) {
  constexpr int kSide = Box<float>::kRows;
  const int lane = lane_index();
  float column[kSide];
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    column[row] = reinterpret_cast<float*>(box + swizzled_offset(row, lane / 4))[lane % 4];
  }
  __syncwarp();
#pragma unroll
  for (int chunk = 0; chunk < kSide / 4; ++chunk) {
    const float* const first = &column[(chunk / 2 * 8) + (chunk % 2)];
    *reinterpret_cast<float4*>(box + swizzled_offset(lane, chunk)) = {first[0], first[2], first[4], first[6]};
  }
}

// A warpgroup's columns of an N-major b.
using Tf32Columns = ptx::RegisterOperand<float, 4>;

template <bool EvensFirst>
__device__ __forceinline__ Tf32Columns load_columns(const Stage& stage, int warpgroup) {
  constexpr int kSide = Box<float>::kColumns;
  const int column = (warpgroup * ptx::kWgmmaM) + (warp_in_warpgroup() * 16) + (lane_index() / 4);
  const std::byte* const box = stage.b + (column / kSide * Box<float>::kBytes) + (column % 4 * sizeof(float));
  Tf32Columns b;
#pragma unroll
  for (int slice = 0; slice < Tf32Columns::kSlices; ++slice) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = EvensFirst ? (lane_index() % 4 * 2) + (i / 2) : (lane_index() % 4) + (i / 2 * 4);
      const int chunk = (column % kSide / 4) + (i % 2 * 2);
      b.slices[slice].registers[i] = *reinterpret_cast<const uint32_t*>(
          box + swizzled_offset(k, chunk) + (slice * ptx::kWgmmaK<float> * kSwizzleBytes));
    }
  }
  return b;
}

}  // namespace backreel::detail::gpu::gemm_sm90
