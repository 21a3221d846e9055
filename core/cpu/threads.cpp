#include <backreel/threads.h>

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <limits>

#include "checks.h"
#include "cpu/quota.h"

namespace backreel {
namespace {

// OpenMP ends the process if it cannot start a thread, so a count that must be a slip is refused.
constexpr int kMostThreads = 4096;

std::atomic<int> chosen_count = 0;

// OpenMP knows the affinity mask, but not the quota.
int default_limit() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  if (setting != nullptr && *setting != '\0') return std::numeric_limits<int>::max();
  const int processors = omp_get_num_procs();
  return std::min(processors, detail::cpu::processor_quota().value_or(processors));
}

}  // namespace

int num_threads() {
  if (const int chosen = chosen_count; chosen > 0) return chosen;
  static const int limit = default_limit();
  return std::min(omp_get_max_threads(), limit);
}

void set_num_threads(int count) {
  detail::Checks("set_num_threads")
      .that(count >= 0 && count <= kMostThreads, "count must be from 1 to ", kMostThreads,
            ", or 0 for the default, but is ", count);
  chosen_count = count;
}

}  // namespace backreel
