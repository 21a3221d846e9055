#include "cuda/runtime/gpu.h"
#include "cuda/topk/indexer_launchers.h"

namespace backreel::detail {

void IndexerParams::run(Gpu device) const {
  using namespace gpu;
#if BACKREEL_WITH_SM90
  if (takes_hopper_indexer(*this, traits_of(device).compute_capability, kernel_override.choice)) {
    return launch_hopper_indexer(device, *this);
  }
#endif
  launch_plain_indexer(device, *this);
}

}  // namespace backreel::detail
