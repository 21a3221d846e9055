#include "cuda/gemm/choice.h"
#include "cuda/gemm/launchers.h"
#include "cuda/runtime/gpu_runtime.h"

namespace backreel::detail {
namespace {

using namespace gpu;

GmmChoice choice_for(Gpu device, const GmmParams& params) {
  return choose_gmm(params, GpuRuntime::of(device).traits().compute_capability, kernel_override.choice);
}

}  // namespace

void GmmParams::run(Gpu device) const {
  switch (choice_for(device, *this)) {
    case GmmChoice::plain: return launch_plain_gmm(device, *this);
    case GmmChoice::portable: return launch_portable_gmm(device, *this);
    case GmmChoice::hopper:
      return launch_hopper_gmm(
          device, split == Split::rows ? GmmProducts{this, nullptr} : GmmProducts{nullptr, this});
  }
}

void GmmBackwardParams::run(Gpu device) const {
  if (choice_for(device, da) == GmmChoice::hopper && choice_for(device, db) == GmmChoice::hopper) {
    return launch_hopper_gmm(device, {.by_rows = &da, .by_depth = &db});
  }
  da.run(device);
  db.run(device);
}

void GmmQuery::run(Gpu device) const {
  const GmmChoice choice = choice_for(device, product);
  *traits = {.name = name_of(choice), .activates = choice == GmmChoice::hopper && product.dtype == bf16};
}

}  // namespace backreel::detail
