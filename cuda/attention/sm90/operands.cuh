#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"
#include "ops/attention/attention_params.h"

// How attention's tiles come by TMA, and are read by wgmma.
namespace backreel::detail::gpu::attention_sm90 {

using namespace attention_parts;

constexpr int kBoxColumns = kSwizzleBytes / 2;

// Where a load starts and ends. Tokens count from the start of the batch's row.
struct HeadsPlace {
  int batch, head, token, end_token;
};

// A tensor map of q, k, v or dy in which each load sets its own last token, so that it brings zeros from
// there on. A tile is placed so that the axis of tokens ends with its last token. Two more axes, a fine and a
// coarse one, add any offset modulo 2^64, which picks the batch's row and undoes that displacement.
//
// The map's own address must not be displaced: TMA reads there for a box that lies wholly outside.
struct HeadsMap {
  static constexpr int kFineShift = 4, kCoarseShift = 34;
  static constexpr int kSteps = 1 << (kCoarseShift - kFineShift);

  CUtensorMap map;
  int64_t batch_bytes, token_bytes;
  int tokens;

  template <class T>
  static HeadsMap of(const Heads& x, const std::array<int64_t, 3>& shape, int box_tokens, int box_heads = 1) {
    const auto [tokens, heads, width] = shape;
    constexpr int64_t kBytes = sizeof(T);
    return {make_tensor_map(TmaTile<T, 8>::box(), x.data, width,
                            {{heads, x.head_stride, static_cast<uint32_t>(box_heads)},
                             {tokens, x.token_stride, static_cast<uint32_t>(box_tokens)},
                             {kSteps, (int64_t{1} << kFineShift) / kBytes},
                             {kSteps, (int64_t{1} << kCoarseShift) / kBytes}}),
            x.batch_stride * kBytes, x.token_stride * kBytes, static_cast<int>(tokens)};
  }

  __device__ std::array<int, 5> coordinates(const HeadsPlace& at) const {
    const auto offset =
        static_cast<uint64_t>((at.batch * batch_bytes) + ((at.end_token - tokens) * token_bytes));
    return {0, at.head, tokens - (at.end_token - at.token), static_cast<int>((offset >> kFineShift) % kSteps),
            static_cast<int>(offset >> kCoarseShift)};
  }
};

// Rows of `Width` elements in shared memory, as a swizzled box for each 64 columns.
template <class T, int Rows, int Width>
struct alignas(kTileAlignment) Boxes {
  using Box = TmaTile<T, Rows>;
  static constexpr int kCount = Width / kBoxColumns;

  std::byte boxes[kCount][Box::kBytes];

  __device__ void load(const HeadsMap& from, const HeadsPlace& at, ptx::Mbarrier& barrier) {
    load(from, from.coordinates(at), 0, barrier);
  }
  // For a loop that finds its first coordinates once.
  __device__ void load(const HeadsMap& from, const std::array<int, 5>& first, int tokens_on,
                       ptx::Mbarrier& barrier) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const std::array<int, 5> at{i * kBoxColumns, first[1], first[2] + tokens_on, first[3], first[4]};
      ptx::tma_load(boxes[i], from.map, at, barrier);
    }
  }

  __device__ uint32_t address(int box = 0, int row = 0) const {
    return ptx::shared_address(boxes) + (box * Box::kBytes) + (row * kSwizzleBytes);
  }
  // As an operand whose K is the width, or the rows.
  __device__ ptx::LongOperand<Box> along_width(int first_row = 0, int first_box = 0) const {
    return {{address(first_box, first_row)}};
  }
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
