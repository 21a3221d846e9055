#include "core/kernels/visit_dtype.h"
#include "cuda/moe/launchers.h"

namespace backreel::detail {
namespace {

template <class Params>
void launch_hopper(Gpu device, DType dtype, const Params& params) {
  visit_among<BFloat16, Half>(dtype, [&]<class T>() {
    if constexpr (BACKREEL_WITH_SM90) gpu::HopperMoe<T>::launch(device, params);
  });
}

}  // namespace

void FusedActivateParams::run(Gpu device) const { launch_hopper(device, epilogue.layer.dtype, *this); }
void FusedActivateBackwardParams::run(Gpu device) const {
  launch_hopper(device, epilogue.layer.dtype, *this);
}
void FusedWgradsParams::run(Gpu device) const { launch_hopper(device, dtype, *this); }

}  // namespace backreel::detail
