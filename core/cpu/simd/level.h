#pragma once

#include <cstdint>
#include <type_traits>

#include "core/cpu/vector_level.h"

// A source file of vector kernels is compiled once for each level. Its code stands between
// BACKREEL_VECTOR_CODE_BEGIN and _END, in the namespace BACKREEL_LEVEL, and after every #include.
//
// Flags such as -mavx2 would also apply to the inline functions of shared headers. The linker could then
// hand those copies to a processor that cannot run them.

#define BACKREEL_PRAGMA(words) _Pragma(#words)

#ifdef __clang__
#define BACKREEL_TARGET_BEGIN(features) \
  BACKREEL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define BACKREEL_TARGET_END BACKREEL_PRAGMA(clang attribute pop)
#else
#define BACKREEL_TARGET_BEGIN(features) \
  BACKREEL_PRAGMA(GCC push_options) BACKREEL_PRAGMA(GCC target(features))
#define BACKREEL_TARGET_END BACKREEL_PRAGMA(GCC pop_options)
#endif

#ifdef BACKREEL_FOR_AVX512
#define BACKREEL_LEVEL avx512
#define BACKREEL_VECTOR_CODE_BEGIN BACKREEL_TARGET_BEGIN(BACKREEL_AVX512_FEATURES)
#define BACKREEL_VECTOR_CODE_END BACKREEL_TARGET_END
#elif defined(BACKREEL_FOR_AVX2)
#define BACKREEL_LEVEL avx2
#define BACKREEL_VECTOR_CODE_BEGIN BACKREEL_TARGET_BEGIN(BACKREEL_AVX2_FEATURES)
#define BACKREEL_VECTOR_CODE_END BACKREEL_TARGET_END
#else
#define BACKREEL_LEVEL portable
#define BACKREEL_VECTOR_CODE_BEGIN
#define BACKREEL_VECTOR_CODE_END
#endif

namespace backreel::detail::cpu {

using ThisLevel = Level<VectorLevel::BACKREEL_LEVEL>;

namespace BACKREEL_LEVEL {

// 16, 32 or 64.
constexpr int64_t kVectorBytes = int64_t{16} << static_cast<int>(VectorLevel::BACKREEL_LEVEL);

template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};

template <class T, int Lanes = kLanes<T>>
using Vector = VectorOf<T, Lanes>::Type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
// The bits of as many 16-bit floats as Floats has lanes.
using NarrowBits = Vector<uint16_t, kLanes<float>>;

// Picks lanes by index from the concatenation of a and b. GCC 11 lacks the builtin.
#if __has_builtin(__builtin_shufflevector)
#define BACKREEL_SHUFFLE __builtin_shufflevector
#else
#define BACKREEL_SHUFFLE shuffle_by_lanes
BACKREEL_VECTOR_CODE_BEGIN
template <class V, class... Number>
[[gnu::always_inline]] inline auto shuffle_by_lanes(V a, V b, Number... lanes) {
  using T = std::remove_reference_t<decltype(a[0])>;
  constexpr int kCount = sizeof(V) / sizeof(T);
  return Vector<T, sizeof...(lanes)>{(lanes < kCount ? a : b)[lanes % kCount]...};
}
BACKREEL_VECTOR_CODE_END
#endif

}  // namespace BACKREEL_LEVEL
}  // namespace backreel::detail::cpu
