#pragma once

#include "core/kernels/fault.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail {

// Raises a fault for an integer outside [min, max].
struct RangeCheck {
  DType dtype;
  const void* values;
  int64_t min, max;
  FaultSink outside;

  template <class T>
  struct Function;
  void visit(const auto& body) const {
    visit_among<int64_t, int32_t, int16_t, int8_t, uint8_t>(dtype,
                                                            [&]<class T>() { body(Function<T>{*this}); });
  }
};

template <class T>
struct RangeCheck::Function : RangeCheck {
  BACKREEL_HOST_DEVICE void operator()(int64_t i) const {
    const T value = static_cast<const T*>(values)[i];
    if (value < min || value > max) outside.raise(value, min, max);
  }
};

}  // namespace backreel::detail
