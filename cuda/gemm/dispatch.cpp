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
      return launch_hopper_gmm(device,
                               grouping == Grouping::m ? GmmLaunch{this, nullptr} : GmmLaunch{nullptr, this});
  }
}

void GmmBackwardParams::run(Gpu device) const {
  if (choice_for(device, da) == GmmChoice::hopper && choice_for(device, db) == GmmChoice::hopper) {
    return launch_hopper_gmm(device, {.m_grouped = &da, .k_grouped = &db});
  }
  da.run(device);
  db.run(device);
}

GmmTraits GmmParams::traits(Gpu device) const {
  const GmmChoice choice = choice_for(device, *this);
  return {.name = name_of(choice), .fuses_activation = choice == GmmChoice::hopper && dtype == bf16};
}

}  // namespace backreel::detail
