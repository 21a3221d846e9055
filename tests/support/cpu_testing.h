#pragma once

#include "core/cpu/vector_level.h"
#include "tests/support/testing.h"

// What the tests of the CPU backend share.
namespace backreel::testing {

// Restores the thread count and the vector level at the end of a scope.
class CpuSettings {
 public:
  CpuSettings() = default;
  CpuSettings(const CpuSettings&) = delete;
  CpuSettings& operator=(const CpuSettings&) = delete;
  ~CpuSettings() {
    set_num_threads(0);
    detail::cpu::vector_level() = level_;
  }

 private:
  detail::cpu::VectorLevel level_ = detail::cpu::vector_level();
};

// At each that this processor has.
inline void with_each_vector_level(const std::function<void()>& body) {
  using enum detail::cpu::VectorLevel;
  const CpuSettings settings;
  for (const auto level : {portable, avx2, avx512}) {
    if (level > detail::cpu::best_vector_level()) return;
    detail::cpu::vector_level() = level;
    INFO("vector level ", cpu_vector_level());
    body();
  }
}

inline void with_each_thread_count(const std::function<void()>& body) {
  const CpuSettings settings;
  for (const int threads : {1, 2, 7}) {
    set_num_threads(threads);
    INFO(threads, " threads");
    body();
  }
}

}  // namespace backreel::testing
