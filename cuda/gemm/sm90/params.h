#pragma once

#include <cstddef>

#include "cuda/gemm/sm90/schedule.h"
#include "cuda/primitives/sm90/tensor_map.h"

namespace backreel::detail::gpu::gemm_sm90 {

constexpr int kClusterBlocks = 2;

// What one TMA copy moves. It is square, so that one tensor map serves a K-major and an MN-major operand.
template <class T>
using Box = TmaTile<T, kSwizzleBytes / sizeof(T)>;

TmaBox box_of(DType dtype, Rounding rounding = Rounding::none);

// For the `b` of an M-grouped GEMM, [count, k, n]. If they all share one matrix, it is a batch of one.
CUtensorMap map_of_matrices(const TmaBox& box, const Matrices& matrices, int64_t count, int64_t k, int64_t n);

// The first bytes of an input, in equal shares for the blocks to prefetch.
struct PrefetchRange {
  const std::byte* data;
  int block_bytes;
};

struct Operands {
  CUtensorMap a, b, out;
  PrefetchRange a_prefetch, b_prefetch;
};

// What every GEMM on the Hopper kernel has.
struct Persistent {
  Persistent(Gpu device, const Groups& divided);

  Groups groups;
  int clusters;
  unsigned long long* tile_counter;
};

// gmm's argument to it, made on the host from shapes alone.
struct Params : Persistent {
  Params(Gpu device, const GmmLaunch& launch);

  Operands m_grouped{}, k_grouped{};
  Schedule schedule;
  int b_batch_step = 0;  // 0 where all groups share one matrix, which is then mapped as a batch of one.
  bool has_m_grouped, has_k_grouped;
  bool k_grouped_out_is_f32 = false;

  BACKREEL_HOST_DEVICE const Operands& operands(const Tile& tile) const {
    return tile.grouping == Grouping::m ? m_grouped : k_grouped;
  }
};

}  // namespace backreel::detail::gpu::gemm_sm90
