#pragma once

#include <atomic>

namespace backreel::detail::cpu {

// The instruction sets that kernels are compiled for. Each includes those before it.
enum class VectorLevel { portable, avx2, avx512 };

// What the compiler may use at each level, and what best_vector_level() asks the processor for.
#define BACKREEL_AVX2_FEATURES "avx2,fma,f16c,bmi,bmi2,popcnt"
#define BACKREEL_AVX512_FEATURES "avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl"

VectorLevel best_vector_level();

// The level in use. Tests lower it.
std::atomic<VectorLevel>& vector_level();

// Calls body.operator()<Level>() for the level in use.
template <class Body>
void visit_vector_level(const Body& body) {
#ifdef __x86_64__
  const VectorLevel level = vector_level();
  if (level == VectorLevel::avx512) return body.template operator()<VectorLevel::avx512>();
  if (level == VectorLevel::avx2) return body.template operator()<VectorLevel::avx2>();
#endif
  body.template operator()<VectorLevel::portable>();
}

}  // namespace backreel::detail::cpu
