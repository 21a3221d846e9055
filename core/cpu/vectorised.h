#pragma once

#include <type_traits>

#include "core/cpu/vector_level.h"

// For plain loops over the scalar functions that both backends share. The compiler vectorises a copy of the
// loop for each level. It fuses and reorders nothing, so all copies give the same bits.
namespace backreel::detail::cpu {

// Before a loop in which no iteration reads what another writes. GCC then needs no scalar fallback.
#ifdef __clang__
#define BACKREEL_INDEPENDENT_ITERATIONS
#else
#define BACKREEL_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

// Bodies come by value: no store can change a copy, so what it captured stays in registers.
template <class Body>
[[gnu::flatten]] void run_at(Portable /*level*/, const Body body) {
  body();
}

#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::target(BACKREEL_AVX2_FEATURES)]] void run_at(Avx2 /*level*/, const Body body) {
  body();
}

template <class Body>
[[gnu::flatten, gnu::target(BACKREEL_AVX512_FEATURES)]] void run_at(Avx512 /*level*/, const Body body) {
  body();
}
#endif

// Each copy adds to the code's size, so a caller asks for the wide levels only where they are worth it.
template <bool AtEveryLevel = true, class Body>
void vectorised(const Body& body) {
  if constexpr (AtEveryLevel) {
    visit_vector_level([&](auto level) { run_at(level, body); });
  } else {
    run_at(Portable{}, body);
  }
}

template <class T>
constexpr bool kIsF32 = std::is_same_v<T, float>;

}  // namespace backreel::detail::cpu
