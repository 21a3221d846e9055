#pragma once

#include <cmath>
#include <cstring>

#include "core/cpu/simd/level.h"
#include "core/kernels/narrow_float.h"

// What each level must supply, here in plain C++ for any processor.
namespace backreel::detail::cpu::portable {

#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

// a * b + c, rounded once where the processor can do that.
template <class V>
V multiply_add(V a, V b, V c) {
#if defined(__FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
  for (size_t lane = 0; lane < sizeof(V) / sizeof(c[0]); ++lane)
    c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
#else
  return (a * b) + c;
#endif
}

inline Words zero_extend(NarrowBits bits) { return __builtin_convertvector(bits, Words); }
// Each word must fit in 16 bits.
inline NarrowBits shorten(Words words) { return __builtin_convertvector(words, NarrowBits); }

inline Floats decode_halves(NarrowBits bits) {
  Floats values{};
  for (int lane = 0; lane < kLanes<float>; ++lane) values[lane] = FormatOf<Half>::decode(bits[lane]);
  return values;
}

inline NarrowBits encode_halves(Floats values) {
  NarrowBits bits{};
  for (int lane = 0; lane < kLanes<float>; ++lane) bits[lane] = FormatOf<Half>::encode(values[lane]);
  return bits;
}

// pmaddwd and an add: each lane of a and b holds two 16-bit integers, whose dot product is accumulated.
inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  const auto low = [](Ints pairs) { return Ints(Words(pairs) << 16) >> 16; };
  return sums + (low(a) * low(b)) + ((a >> 16) * (b >> 16));
}

// The same in one instruction (VNNI's vpdpwssd), which only some processors of a level have.
inline bool has_vnni() { return false; }
inline Ints add_pair_products_vnni(Ints a, Ints b, Ints sums) { return add_pair_products(a, b, sums); }

// Masked load and store of the first `count` words, from 0 to a whole vector. The other lanes load as 0.
inline Words load_first(const void* from, int64_t count) {
  Words words{};
  std::memcpy(&words, from, 4 * count);
  return words;
}
inline void store_first(void* to, Words words, int64_t count) { std::memcpy(to, &words, 4 * count); }

// A vector whose i-th block of 16 bytes is read at from[i * step] + offset.
inline Words load_blocks(const char* const* from, int64_t /*step*/, int64_t offset) {
  return load_first(from[0] + offset, 4);
}
// The same 16 bytes in every block.
inline Words broadcast_block(const void* from) { return load_first(from, 4); }

// A non-temporal store to an aligned address. Other threads may see the values only after finish_streaming().
inline void stream(void* to, Words words) { std::memcpy(to, &words, sizeof words); }
inline void finish_streaming() {}

// Bit i says whether a[i] >= b[i].
inline uint32_t lanes_at_least(Ints a, Ints b) {
  Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  bits |= BACKREEL_SHUFFLE(bits, bits, 2, 3, 0, 1);
  return bits[0] | bits[1];
}

// Moves the chosen lanes to the front, in order. The other lanes are unspecified.
inline Ints compress(Ints values, uint32_t chosen) {
  Ints packed{};
  if (chosen == 0) return packed;
  int count = 0;
  for (int lane = 0; lane < kLanes<int32_t>; ++lane) {
    packed[count] = values[lane];
    count += static_cast<int>((chosen >> lane) & 1U);
  }
  return packed;
}

}  // namespace backreel::detail::cpu::portable
