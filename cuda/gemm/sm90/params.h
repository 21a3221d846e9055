#pragma once

#include <cstddef>

#include "cuda/gemm/sm90/schedule.h"
#include "cuda/primitives/sm90/tensor_map.h"

namespace backreel::detail::gpu::hopper {

constexpr int kClusterBlocks = 2;

// The first bytes of an input, in equal shares for the blocks to prefetch.
struct OperandHead {
  const std::byte* data;
  int block_bytes;
};

struct Operands {
  TensorMap a, b, out;
  OperandHead a_head, b_head;
};

// The Hopper kernel's argument.
struct Job {
  Job(Gpu device, const GmmProducts& products);

  Operands by_rows{}, by_depth{};
  Groups groups;
  int clusters;
  Schedule schedule;
  unsigned long long* ticket_counter;
  int group_step = 0;  // 0 where all groups share one matrix, which is then mapped as a batch of one.
  bool has_rows, has_depth;
  bool depth_out_is_f32 = false;
  GmmParams::Finish finish;

  BACKREEL_HOST_DEVICE const Operands& operands(const Tile& tile) const {
    return tile.split == GmmParams::Split::rows ? by_rows : by_depth;
  }
};

}  // namespace backreel::detail::gpu::hopper
