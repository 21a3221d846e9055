#include "cuda/runtime/gpu.h"
#include "cuda/rwkv/choice.h"
#include "cuda/rwkv/launchers.h"

namespace backreel::detail {
namespace {

using namespace gpu;

template <class Params>
void launch_rwkv7(Gpu device, const Rwkv7Params& forward, const Params& params) {
  const int compute_capability = BACKREEL_WITH_SM90 ? traits_of(device).compute_capability : 0;
  const Rwkv7Choice choice = choose_rwkv7(forward, compute_capability, kernel_override.choice);
  if (choice == Rwkv7Choice::plain) return launch_plain_rwkv7(device, params);
  if (choice == Rwkv7Choice::recurrent) return launch_recurrent_rwkv7(device, params);
  if constexpr (BACKREEL_WITH_SM90) launch_sm90_rwkv7(device, params);
}

}  // namespace

void Rwkv7Params::run(Gpu device) const { launch_rwkv7(device, *this, *this); }

void Rwkv7BackwardParams::run(Gpu device) const { launch_rwkv7(device, forward, *this); }

}  // namespace backreel::detail
