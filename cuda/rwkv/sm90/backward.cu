#include "cuda/rwkv/sm90/backward.cuh"

#include "cuda/rwkv/launchers.h"

namespace backreel::detail::gpu {

void launch_sm90_rwkv7(Gpu device, const Rwkv7BackwardParams& params) {
  using namespace rwkv_sm90;
  const QueueMemory memory(device, params.forward, true, kBackwardOccupancy);
  const BackwardArguments arguments{
      TensorMaps::of(params.forward, params.forward.in), TensorMaps::of(params.forward, params.grads),
      map_of(params.forward, params.dy, params.forward.value_width), params, memory.queue()};
  const Grid grid{.blocks = memory.blocks(),
                  .threads = kWarpgroupThreads,
                  .shared_bytes = sizeof(BackwardShared),
                  .pdl = true};
  launch_grid(device, grid, params.forward.dtype == f16 ? rwkv7_backward<Half> : rwkv7_backward<BFloat16>,
              arguments);
}

}  // namespace backreel::detail::gpu
