#pragma once

#include <backreel/dtype.h>

#include <algorithm>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// std::bit_cast is not callable from device code.
template <class To, class From>
BACKREEL_HOST_DEVICE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(static_cast<void*>(&result), &value, sizeof(To));
  return result;
}

// Converts between f32 and a binary float of fewer bits, rounding to nearest even.
template <unsigned ExponentBits, unsigned MantissaBits, bool HasInfinity>
struct NarrowFormat {
  static constexpr unsigned kMantissaBits = MantissaBits;
  static constexpr uint32_t kSignShift = ExponentBits + MantissaBits;
  static constexpr uint32_t kNan = (1U << kSignShift) - 1;
  static constexpr uint32_t kOverflow = HasInfinity ? kNan >> MantissaBits << MantissaBits : kNan;
  static constexpr uint32_t kDroppedBits = 23 - MantissaBits;
  static constexpr uint32_t kRebias = (128U - (1U << (ExponentBits - 1))) << 23U;
  static constexpr uint32_t kF32Infinity = 0x7f800000;
  static constexpr uint32_t kF32Nan = 0x7fc00000;
  // The f32 whose last place is this format's subnormal step: adding to it makes the hardware round.
  static constexpr uint32_t kSubnormalAnchor = kRebias + ((kDroppedBits + 1) << 23U);

  static BACKREEL_HOST_DEVICE uint32_t encode(float value) {
    const auto bits = bits_as<uint32_t>(value);
    const uint32_t sign = bits >> 31U << kSignShift;
    const uint32_t magnitude = bits & 0x7fffffffU;
    if (magnitude > kF32Infinity) return sign | kNan;
    if (kRebias != 0 && magnitude < kRebias + (1U << 23U)) {
      const float anchored = bits_as<float>(magnitude) + bits_as<float>(kSubnormalAnchor);
      return sign | (bits_as<uint32_t>(anchored) - kSubnormalAnchor);
    }
    const uint32_t rebiased = magnitude - kRebias;
    const uint32_t half_step = (1U << (kDroppedBits - 1)) - 1 + ((rebiased >> kDroppedBits) & 1U);
    return sign | std::min((rebiased + half_step) >> kDroppedBits, uint32_t{kOverflow});
  }

  static BACKREEL_HOST_DEVICE float decode(uint32_t code) {
    if (kRebias == 0) return bits_as<float>(code << kDroppedBits);
    const uint32_t magnitude = code & kNan;
    uint32_t bits = (magnitude << kDroppedBits) + kRebias;
    if (magnitude >= kOverflow) {
      bits = HasInfinity && magnitude == kOverflow ? kF32Infinity : kF32Nan;
    } else if (magnitude >> MantissaBits == 0) {
      bits =
          bits_as<uint32_t>(bits_as<float>(kSubnormalAnchor + magnitude) - bits_as<float>(kSubnormalAnchor));
    }
    return bits_as<float>(bits | (code >> kSignShift << 31U));
  }
};

template <class T>
struct FormatOf;
template <>
struct FormatOf<Half> : NarrowFormat<5, 10, true> {};
template <>
struct FormatOf<BFloat16> : NarrowFormat<8, 7, true> {};
template <>
struct FormatOf<Float8E4M3> : NarrowFormat<4, 3, false> {};
template <>
struct FormatOf<Float8E5M2> : NarrowFormat<5, 2, true> {};

template <class T>
concept NarrowFloat = !std::is_arithmetic_v<T>;

template <NarrowFloat T>
BACKREEL_HOST_DEVICE T from_f32(float value) {
  T result;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else
#endif
  {
    result.bits = static_cast<decltype(T::bits)>(FormatOf<T>::encode(value));
  }
  return result;
}

template <NarrowFloat T>
BACKREEL_HOST_DEVICE float to_f32(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Half>) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
  } else
#endif
  {
    return FormatOf<T>::decode(value.bits);
  }
}

}  // namespace backreel::detail
