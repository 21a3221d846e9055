#pragma once

#include <array>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// A bad value in an index argument. Both strings are literals: a GPU only carries their addresses.
struct Fault {
  const char* op;
  const char* pattern;  // Each "{}" takes the next value.
  std::array<int64_t, 3> values;
};

[[noreturn]] void throw_fault(const Fault& fault);

// In a GPU's memory. It holds the first fault until a blocking call throws it.
struct FaultSlot {
  unsigned taken;
  Fault fault;
};

// Lets one check serve both sides: on the host it throws, and in a kernel it fills the slot.
struct FaultSink {
  FaultSlot* slot;
  const char* op;
  const char* pattern;

  BACKREEL_HOST_DEVICE void raise(int64_t first, int64_t second = 0, int64_t third = 0) const {
    const Fault fault{op, pattern, {first, second, third}};
#ifdef __CUDA_ARCH__
    if (atomicExch(&slot->taken, 1U) == 0) slot->fault = fault;
#else
    throw_fault(fault);
#endif
  }
};

}  // namespace backreel::detail
