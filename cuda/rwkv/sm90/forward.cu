#include "cuda/rwkv/sm90/forward.cuh"

#include "cuda/rwkv/launchers.h"

namespace backreel::detail::gpu {

void launch_sm90_rwkv7(Gpu device, const Rwkv7Params& params) {
  using namespace rwkv_sm90;
  const QueueMemory memory(device, params, false, kForwardOccupancy);
  const ForwardArguments arguments{TensorMaps::of(params, params.in),
                                   map_of(params, params.y, params.value_width), params, memory.queue()};
  const Grid grid{.blocks = memory.blocks(),
                  .threads = kWarpgroupThreads,
                  .shared_bytes = sizeof(ForwardShared),
                  .pdl = true};
  launch_grid(device, grid, params.dtype == f16 ? rwkv7_forward<Half> : rwkv7_forward<BFloat16>, arguments);
}

}  // namespace backreel::detail::gpu
