#include "core/cpu/threads.h"

#include <backreel/threads.h>

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <limits>

#include "core/cpu/quota.h"
#include "core/tensor/checks.h"
#include "core/util/fork.h"

namespace backreel {
namespace {

// OpenMP ends the process if it cannot start a thread, so an implausible count is refused.
constexpr int kMaxThreads = 4096;

std::atomic<int> chosen_count = 0;

// OpenMP knows the affinity mask, but not the quota.
int limit_among(const detail::cpu::Neighbours& neighbours) {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  if (setting != nullptr && *setting != '\0') return std::numeric_limits<int>::max();
  int limit = omp_get_num_procs() / neighbours.on_processors;
  if (const auto quota = detail::cpu::processor_quota()) {
    limit = std::min(limit, *quota / neighbours.in_quota);
  }
  return std::max(limit, 1);
}

std::atomic<int>& default_limit() {
  return detail::made_once([] { return std::atomic<int>(limit_among({})); });
}

}  // namespace

void detail::cpu::share_threads_with(const Neighbours& neighbours) {
  default_limit() = std::min(default_limit().load(), limit_among(neighbours));
}

int num_threads() {
  if (const int chosen = chosen_count; chosen > 0) return chosen;
  return std::min(omp_get_max_threads(), default_limit().load());
}

void set_num_threads(int count) {
  detail::Checks("set_num_threads")
      .that(count >= 0 && count <= kMaxThreads, "count must be from 1 to ", kMaxThreads,
            ", or 0 for the default, but is ", count);
  chosen_count = count;
}

}  // namespace backreel
