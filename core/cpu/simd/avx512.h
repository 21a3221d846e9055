#pragma once

#include <immintrin.h>

#include "core/cpu/simd/level.h"

// See portable.h for what these do.
// NOLINTBEGIN(portability-simd-intrinsics)
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::avx512 {

constexpr int kRegisters = 32;

// GCC 12 warns of an uninitialised value in its own forms of some conversions that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }

inline Words zero_extend(NarrowBits bits) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(bits)));
}

inline NarrowBits shorten(Words words) {
  return NarrowBits(_mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(words)));
}

inline Floats decode_halves(NarrowBits bits) { return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(bits)); }

inline NarrowBits encode_halves(Floats values) {
  return NarrowBits(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  sums += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  asm("" : "+v"(sums));  // Or GCC defers the additions, and runs out of registers for the products.
  return sums;
}

inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }

// Inline assembly, since the VNNI intrinsic would need a vector level of its own.
inline Ints add_pair_products_vnni(Ints a, Ints b, Ints sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

inline Words load_first(const void* from, int64_t count) {
  return Words(_mm512_maskz_loadu_epi32((1U << count) - 1, from));
}

inline void store_first(void* to, Words words, int64_t count) {
  _mm512_mask_storeu_epi32(to, (1U << count) - 1, __m512i(words));
}

inline __m128i load_block(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

inline Words broadcast_block(const void* from) {
  return Words(_mm512_maskz_broadcast_i32x4(kAllLanes, load_block(from)));
}

inline Words load_blocks(const char* const* from, int64_t step, int64_t offset) {
  auto blocks = __m512i(broadcast_block(from[0] + offset));
  blocks = _mm512_inserti32x4(blocks, load_block(from[step] + offset), 1);
  blocks = _mm512_inserti32x4(blocks, load_block(from[2 * step] + offset), 2);
  return Words(_mm512_inserti32x4(blocks, load_block(from[3 * step] + offset), 3));
}

inline void stream(void* to, Words words) { _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(words)); }
inline void finish_streaming() { _mm_sfence(); }

inline uint32_t lanes_at_least(Ints a, Ints b) {
  // NOLINTNEXTLINE(misc-const-correctness): the asm writes it.
  __mmask16 lanes = _mm512_cmpge_epi32_mask(__m512i(a), __m512i(b));
  asm("" : "+k"(lanes));  // Or GCC 12 widens it for free, and if it spills it, stores 16 bits and loads 32.
  return lanes;
}

inline Ints compress(Ints values, uint32_t chosen) {
  // The form that zeroes the other lanes waits for its destination on Zen 4.
  return Ints(_mm512_mask_compress_epi32(__m512i(values), chosen, __m512i(values)));
}

}  // namespace backreel::detail::cpu::avx512
BACKREEL_VECTOR_CODE_END
// NOLINTEND(portability-simd-intrinsics)
