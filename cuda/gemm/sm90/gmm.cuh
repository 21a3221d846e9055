#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/f64_mainloop.cuh"
#include "cuda/gemm/sm90/kernel.cuh"
#include "cuda/gemm/sm90/mainloop.cuh"

// gmm on the Hopper kernel: an M-grouped GEMM, a K-grouped one, or both, with every operand loaded by TMA.
namespace backreel::detail::gpu {
namespace gemm_sm90 {

// BOrder is that of the M-grouped GEMM's b.
template <class T, bool IsExactF32, ptx::Major BOrder, class Function>
struct Gmm : Params {
  using Params::Params;

  using Element = T;
  using Mainloop = std::conditional_t<IsExactF32, F64Mainloop<Gmm>, WgmmaMainloop<Gmm>>;
  using Epilogue = StoreEpilogue<Gmm, Function>;
  using MGrouped = TileLayout<kMGroupedRowStep, ptx::Major::k, BOrder>;
  using KGrouped = TileLayout<kKGroupedRowStep, ptx::Major::mn, ptx::Major::mn>;
  static constexpr bool kGathers = false;

  __device__ const CUtensorMap& map_of_a(const Tile& tile) const { return operands(tile).a; }
  __device__ const CUtensorMap& map_of_b(const Tile& tile) const { return operands(tile).b; }

  __device__ TmaCoordinates coordinates_of_a(const Tile& tile, int row, int k) const {
    return tile.grouping == Grouping::m ? ragged_coordinates(row, tile.row + tile.rows, k)
                                        : ragged_coordinates(k, tile.k_end, row);
  }

  __device__ TmaCoordinates coordinates_of_b(const Tile& tile, int column, int k) const {
    return tile.grouping == Grouping::m ? coordinates_in_matrix<BOrder>(column, k, tile.group * b_batch_step)
                                        : ragged_coordinates(k, tile.k_end, column);
  }

  __device__ Output output(const Tile& tile) const {
    return {&operands(tile).out, tile.grouping == Grouping::k && k_grouped_out_is_f32, false};
  }

  __device__ void prefetch_at_start() const {
    const auto prefetch_share = [](const PrefetchRange& range) {
      if (range.block_bytes > 0) {
        ptx::bulk_prefetch(range.data + (blockIdx.x * range.block_bytes), range.block_bytes);
      }
    };
    const auto prefetch = [&](const Operands& operands) {
      ptx::prefetch_tensor_map(operands.a);
      ptx::prefetch_tensor_map(operands.b);
      ptx::prefetch_tensor_map(operands.out);
      prefetch_share(operands.a_prefetch);
      prefetch_share(operands.b_prefetch);
    };
    if (has_m_grouped) prefetch(m_grouped);
    if (has_k_grouped) prefetch(k_grouped);
  }
};

}  // namespace gemm_sm90

template <class T, bool BIsKMajor, bool IsExactF32>
void launch_hopper_gmm(Gpu device, const GmmLaunch& launch) {
  constexpr ptx::Major kBOrder = BIsKMajor ? ptx::Major::k : ptx::Major::mn;
  const auto launch_with = [&]<class Function>(Function) {
    launch_gemm(device, gemm_sm90::Gmm<T, IsExactF32, kBOrder, Function>(device, launch));
  };
  if constexpr (std::is_same_v<T, BFloat16>) {
    std::visit(launch_with, launch.primary().activation);
  } else {
    launch_with(Identity{});
  }
}

}  // namespace backreel::detail::gpu
