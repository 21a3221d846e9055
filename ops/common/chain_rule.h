#pragma once

#include "core/kernels/host_device.h"

namespace backreel::detail {

// In a rule that works element by element, an incoming gradient of zero gives zero, even where the slope is
// infinite or NaN. So the branch that `where` does not take cannot spoil the one that it takes.
template <class T>
BACKREEL_HOST_DEVICE T unless_zero(T incoming, T outgoing) {
  return incoming == 0 ? T{0} : outgoing;
}

}  // namespace backreel::detail
