#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// For work that needs its position or has several outputs. `family.visit(body)` calls `body` with a
// function object, which each backend calls once for every index below `count`, in any order.
template <class Family>
struct ForEachParams {
  Family family;
  int64_t count;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
