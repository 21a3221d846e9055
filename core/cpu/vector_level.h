#pragma once

#include <atomic>

namespace backreel::detail::cpu {

// The instruction sets that kernels are compiled for. Each includes those before it.
enum class VectorLevel { portable, avx2, avx512 };

// What the compiler may use at each level.
#define BACKREEL_AVX2_FEATURES "avx2,fma,f16c,bmi,bmi2,popcnt"
#define BACKREEL_AVX512_FEATURES "avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl"

VectorLevel best_vector_level();

// The level in use. Tests lower it.
std::atomic<VectorLevel>& vector_level();

// Tags that pick the overload of a kernel that was compiled for a level.
template <VectorLevel>
struct Level {};
using Portable = Level<VectorLevel::portable>;
using Avx2 = Level<VectorLevel::avx2>;
using Avx512 = Level<VectorLevel::avx512>;

// Calls body(tag) with the tag of the level in use.
template <class Body>
void visit_vector_level(const Body& body) {
#ifdef __x86_64__
  const VectorLevel level = vector_level();
  if (level == VectorLevel::avx512) return body(Avx512{});
  if (level == VectorLevel::avx2) return body(Avx2{});
#endif
  body(Portable{});
}

}  // namespace backreel::detail::cpu
