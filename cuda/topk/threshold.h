#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/kernels/narrow_float.h"

namespace backreel::detail::gpu::topk {

// Tests rank_key<float>(score) >= min_key with one float comparison, without computing the key.
class Threshold {
 public:
  // The min_key that no score passes. All pass a min_key of 0.
  static constexpr int64_t kAboveAllKeys = int64_t{1} << 32;

  BACKREEL_HOST_DEVICE Threshold(int64_t min_key, bool largest) : flip_(largest ? 0 : ~0U) {
    // In either direction, the threshold divides the scores into low and high ones. NaN is highest.
    const int64_t last_low_key = (largest ? min_key : kAboveAllKeys - min_key) - 1;
    const int64_t from_zero = last_low_key - kSign;
    const auto magnitude =
        static_cast<uint32_t>(std::min(from_zero < 0 ? -from_zero : from_zero, int64_t{kInfinity}));
    last_low_ = bits_as<float>(from_zero < 0 ? kSign | magnitude : magnitude);
    const bool all_are_high = from_zero < -int64_t{kInfinity};
    const bool all_are_low = last_low_key == kAboveAllKeys - 1;
    keep_ = all_are_high || all_are_low ? 0 : ~0U;
    if (all_are_high) flip_ = ~flip_;
  }

  // Bit i is set if scores[i] passes.
  BACKREEL_HOST_DEVICE uint32_t passes(const std::array<float, 32>& scores) const {
    // The mask is accumulated in the mantissas of two floats, as an SM has more FP32 units than INT32 units.
    std::array<float, 2> halves{0x1p23F, 0x1p23F};
    for (unsigned i = 0; i < 32; ++i) {
      halves[i / 16] =
          std::fma(scores[i] <= last_low_ ? 0.0F : 1.0F, static_cast<float>(1U << (i % 16)), halves[i / 16]);
    }
    const uint32_t high = (bits_as<uint32_t>(halves[0]) & 0xffffU) | (bits_as<uint32_t>(halves[1]) << 16U);
    return (high & keep_) ^ flip_;
  }

 private:
  static constexpr uint32_t kSign = 0x80000000;
  static constexpr uint32_t kInfinity = 0x7f800000;

  float last_low_;
  uint32_t keep_, flip_;
};

}  // namespace backreel::detail::gpu::topk
