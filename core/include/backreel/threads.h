#pragma once

#include <string_view>

namespace backreel {

/// How many threads share a large op on the CPU. By default it is OMP_NUM_THREADS, or else one for each
/// processor that the affinity mask and a container's quota allow. Results do not depend on it.
int num_threads();

/// Sets num_threads() for the whole process. 0 restores the default.
void set_num_threads(int count);

/// The SIMD instruction set that CPU kernels use: "avx512", "avx2" or "portable". It is the best that the
/// processor has, unless BACKREEL_CPU_VECTOR_LEVEL names a lower one.
std::string_view cpu_vector_level();

}  // namespace backreel
