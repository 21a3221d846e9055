#include "cuda/gemm/choice.h"
#include "cuda/gemm/launchers.h"
#include "cuda/runtime/gpu_runtime.h"

namespace backreel::detail {
namespace {

using namespace gpu;

GmmChoice choice_for(Gpu device, const GmmParams& params) {
  const int compute_capability = BACKREEL_WITH_SM90 ? GpuRuntime::of(device).traits().compute_capability : 0;
  return choose_gmm(params, compute_capability, kernel_override.choice);
}

void launch_on_hopper([[maybe_unused]] Gpu device, [[maybe_unused]] const GmmLaunch& launch) {
#if BACKREEL_WITH_SM90
  launch_hopper_gmm(device, launch);
#endif
}

}  // namespace

void GmmParams::run(Gpu device) const {
  switch (choice_for(device, *this)) {
    case GmmChoice::plain: return launch_plain_gmm(device, *this);
    case GmmChoice::portable: return launch_portable_gmm(device, *this);
    case GmmChoice::hopper:
      return launch_on_hopper(device,
                              grouping == Grouping::m ? GmmLaunch{this, nullptr} : GmmLaunch{nullptr, this});
  }
}

void GmmBackwardParams::run(Gpu device) const {
  if (choice_for(device, da) == GmmChoice::hopper && choice_for(device, db) == GmmChoice::hopper) {
    return launch_on_hopper(device, {.m_grouped = &da, .k_grouped = &db});
  }
  da.run(device);
  db.run(device);
}

GmmTraits GmmParams::traits(Gpu device) const {
  const GmmChoice choice = choice_for(device, *this);
  return {.name = name_of(choice), .fuses_activation = choice == GmmChoice::hopper && dtype == bf16};
}

}  // namespace backreel::detail
