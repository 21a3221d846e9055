#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/kernels/narrow_float.h"

namespace backreel::detail {

// The type that arithmetic on elements of type T is done in.
template <class T>
using Wide = std::conditional_t<NarrowFloat<T>, float, std::conditional_t<std::is_integral_v<T>, int64_t, T>>;

template <class T>
BACKREEL_HOST_DEVICE bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression): unlike std::isnan, it takes integers too.
}

// C++ leaves an out-of-range cast undefined, and CPUs and GPUs do differ.
template <class Integer, class Float>
BACKREEL_HOST_DEVICE Integer saturate(Float value) {
  constexpr Integer kMin = std::numeric_limits<Integer>::min();
  constexpr Integer kMax = std::numeric_limits<Integer>::max();
  if (is_nan(value)) return 0;
  if (value <= static_cast<Float>(kMin)) return kMin;
  return value >= static_cast<Float>(kMax) ? kMax : static_cast<Integer>(value);
}

// Narrow floats go through f32, as in PyTorch.
template <class To, class From>
BACKREEL_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (NarrowFloat<From>) {
    return convert<To>(to_f32(value));
  } else if constexpr (NarrowFloat<To>) {
    return from_f32<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From{0};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return saturate<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class T>
BACKREEL_HOST_DEVICE Wide<T> widen(T value) {
  return convert<Wide<T>>(value);
}

// The f32 master value if it still rounds to its 16-bit copy. Otherwise the copy was overwritten, and wins.
template <NarrowFloat T>
BACKREEL_HOST_DEVICE float unless_stale(float original, T copy) {
  return convert<T>(original).bits == copy.bits ? original : widen(copy);
}

}  // namespace backreel::detail
