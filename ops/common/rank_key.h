#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernels/convert.h"

namespace backreel::detail {

template <class T>
using RankKey = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// An unsigned radix key, as wide as the score and higher for a better one. All NaNs are equal and above +inf,
// and -0 equals +0.
template <class T>
BACKREEL_HOST_DEVICE RankKey<T> rank_key(T score, bool largest) {
  using Key = RankKey<T>;
  constexpr Key kSign = Key{1} << ((8 * sizeof(T)) - 1);
  constexpr Key kAllBits = kSign | (kSign - 1);
  Key key;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    // The same in half the instructions: on a GPU, adding 0 turns -0 into +0 and every NaN into 0x7fffffff.
    const int32_t bits = __float_as_int(__fadd_rn(score, 0));
    key = abs(bits) | (~bits & kSign);
  } else
#endif
  {
    const Key bits = bits_as<std::conditional_t<sizeof(T) == 2, uint16_t, Key>>(score);
    const Key magnitude = bits & (kSign - 1);
    const Key signed_key = bits >= kSign ? kSign - magnitude : kSign + magnitude;
    key = is_nan(widen(score)) ? kAllBits : signed_key;
  }
  return largest ? key : kAllBits - key;
}

// Widening bf16 or f16 to f32 keeps the order. This many low bits of the f32's key then need no comparing.
BACKREEL_HOST_DEVICE int unused_key_bits(DType dtype) {
  if (dtype == bf16) return FormatOf<BFloat16>::kDroppedBits;
  return dtype == f16 ? FormatOf<Half>::kDroppedBits : 0;
}

}  // namespace backreel::detail
