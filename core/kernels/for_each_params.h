#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// For work that needs its position or has several outputs. `functor.visit(body)` calls `body` with the
// function object for its dtype, which each backend calls once for every index below `count`, in any order.
template <class Functor>
struct ForEachParams {
  Functor functor;
  int64_t count;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
