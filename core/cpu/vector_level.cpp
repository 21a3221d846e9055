#include "core/cpu/vector_level.h"

#include <backreel/threads.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/tensor/checks.h"
#include "core/util/fork.h"

namespace backreel {
namespace detail::cpu {
namespace {

constexpr std::array<std::string_view, 3> kNames{"portable", "avx2", "avx512"};

VectorLevel initial_level() {
  const char* setting = std::getenv("BACKREEL_CPU_VECTOR_LEVEL");
  if (setting == nullptr || *setting == '\0') return best_vector_level();
  const auto* name = std::ranges::find(kNames, setting);
  Checks("BACKREEL_CPU_VECTOR_LEVEL")
      .that(name != kNames.end(), "must be portable, avx2 or avx512, but is \"", setting, "\"");
  return std::min(static_cast<VectorLevel>(name - kNames.begin()), best_vector_level());
}

}  // namespace

VectorLevel best_vector_level() {
#ifdef __x86_64__
  __builtin_cpu_init();  // A static initializer may get here first.
  // Every processor with these has F16C and the rest of the list too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512vl");
    return has_avx512 ? VectorLevel::avx512 : VectorLevel::avx2;
  }
#endif
  return VectorLevel::portable;
}

std::atomic<VectorLevel>& vector_level() {
  return made_once([] { return std::atomic<VectorLevel>(initial_level()); });
}

}  // namespace detail::cpu

std::string_view cpu_vector_level() {
  return detail::cpu::kNames[static_cast<size_t>(detail::cpu::vector_level().load())];
}

}  // namespace backreel
