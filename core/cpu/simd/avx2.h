#pragma once

#include <immintrin.h>

#include <array>

#include "core/cpu/simd/level.h"

// For each mask of eight lanes, the indices of its set lanes, a byte each.
namespace backreel::detail::cpu::avx2 {
inline constexpr std::array<uint64_t, 256> kChosenLanes = [] {
  std::array<uint64_t, 256> table{};
  for (uint32_t chosen = 0; chosen < table.size(); ++chosen) {
    for (int lane = 7; lane >= 0; --lane) {
      if (((chosen >> lane) & 1U) != 0) table[chosen] = (table[chosen] << 8U) | lane;
    }
  }
  return table;
}();
}  // namespace backreel::detail::cpu::avx2

// See portable.h for what these do.
// NOLINTBEGIN(portability-simd-intrinsics)
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::avx2 {

constexpr int kRegisters = 16;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }

inline Words zero_extend(NarrowBits bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }

inline NarrowBits shorten(Words words) {
  const auto both = __m256i(words);
  return NarrowBits(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

inline Floats decode_halves(NarrowBits bits) { return _mm256_cvtph_ps(__m128i(bits)); }

inline NarrowBits encode_halves(Floats values) {
  return NarrowBits(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sums));  // Or GCC defers the additions, and runs out of registers for the products.
  return sums;
}

inline bool has_vnni() { return false; }
inline Ints add_pair_products_vnni(Ints a, Ints b, Ints sums) { return add_pair_products(a, b, sums); }

inline __m256i first_lanes(int64_t count) {
  return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count));
}

inline Words load_first(const void* from, int64_t count) {
  return Words(_mm256_maskload_epi32(static_cast<const int*>(from), first_lanes(count)));
}

inline void store_first(void* to, Words words, int64_t count) {
  _mm256_maskstore_epi32(static_cast<int*>(to), first_lanes(count), __m256i(words));
}

inline __m128i load_block(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

inline Words load_blocks(const char* const* from, int64_t step, int64_t offset) {
  return Words(_mm256_set_m128i(load_block(from[step] + offset), load_block(from[0] + offset)));
}

inline Words broadcast_block(const void* from) {
  return Words(_mm256_broadcastsi128_si256(load_block(from)));
}

inline void stream(void* to, Words words) { _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(words)); }
inline void finish_streaming() { _mm_sfence(); }

inline uint32_t lanes_at_least(Ints a, Ints b) { return _mm256_movemask_ps(__m256(b > a)) ^ 0xffU; }

inline Ints compress(Ints values, uint32_t chosen) {
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadu_si64(&kChosenLanes[chosen]));
  return Ints(_mm256_permutevar8x32_epi32(__m256i(values), lanes));
}

}  // namespace backreel::detail::cpu::avx2
BACKREEL_VECTOR_CODE_END
// NOLINTEND(portability-simd-intrinsics)
