#include "cuda/runtime/gpu.h"
#include "cuda/topk/plan.h"

namespace backreel::detail {

void TopKParams::run(Gpu device) const {
  using namespace gpu;
  using namespace gpu::topk;
  const TopKPlan plan = plan_topk(*this, traits_of(device), kernel_override);
  switch (plan.choice) {
    case TopKChoice::short_rows: return launch_short_rows_topk(device, *this);
    case TopKChoice::long_rows:
    case TopKChoice::split_rows: return launch_long_rows_topk(device, *this, plan.long_rows);
    case TopKChoice::plain:
    case TopKChoice::split_plain: return launch_plain_topk(device, *this, plan.plain);
  }
}

}  // namespace backreel::detail
