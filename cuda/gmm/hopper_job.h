#pragma once

#include "hopper/tensor_map.h"
#include "hopper_schedule.h"

namespace backreel::detail::gpu::hopper {

constexpr int kClusterBlocks = 2;

struct ProductMaps {
  TensorMap a, b, out;
};

// The Hopper kernel's argument.
struct Job {
  Job(Gpu device, const GmmProducts& products);

  ProductMaps by_rows{}, by_depth{};
  Groups groups;
  int clusters;
  Schedule schedule;
  unsigned long long* ticket_counter;
  int group_step = 0;  // 0 where all groups share one matrix, as a tensor map wants no stride of 0.
  bool has_rows, has_depth;
  bool depth_out_is_f32 = false;

  BACKREEL_HOST_DEVICE const ProductMaps& maps(const Tile& tile) const {
    return tile.split == GmmKernel::Split::rows ? by_rows : by_depth;
  }
};

}  // namespace backreel::detail::gpu::hopper
