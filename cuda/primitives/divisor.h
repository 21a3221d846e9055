#pragma once

#include <bit>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail::gpu {

// Divides by multiplying (Granlund and Montgomery, 1994). A GPU's own 64-bit division is a long subroutine,
// which a short kernel would spend much of its time fetching.
class Divisor {
 public:
  // For a value of 1 or more.
  explicit Divisor(int64_t value) : value_(value), shift_(std::bit_width(static_cast<uint64_t>(value - 1))) {
    const __uint128_t excess = (__uint128_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64U) / value) + 1;
  }

  // For a dividend of 0 or more.
  BACKREEL_HOST_DEVICE int64_t quotient(int64_t dividend) const {
    const auto bits = static_cast<uint64_t>(dividend);
    return static_cast<int64_t>((static_cast<uint64_t>((__uint128_t{bits} * multiplier_) >> 64U) + bits) >>
                                shift_);
  }
  BACKREEL_HOST_DEVICE int64_t remainder(int64_t dividend) const {
    return dividend - (quotient(dividend) * value_);
  }

 private:
  int64_t value_;
  unsigned shift_;
  uint64_t multiplier_;
};

}  // namespace backreel::detail::gpu
