#pragma once

#include "core/kernels/host_device.h"

namespace backreel::detail {

// In an elementwise gradient rule, an incoming zero gives zero, even where the derivative is infinite or NaN.
// So the branch that `where` does not take cannot put NaN into the gradient.
template <class T>
BACKREEL_HOST_DEVICE T unless_zero(T incoming, T outgoing) {
  return incoming == 0 ? T{0} : outgoing;
}

}  // namespace backreel::detail
