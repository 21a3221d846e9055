#include "core/cpu/tasks.h"

#include <backreel/threads.h>

#include <omp.h>

#include <algorithm>
#include <exception>
#include <limits>
#include <vector>

#include "core/util/fork.h"

namespace backreel::detail::cpu {
namespace {

// A child process has none of its parent's threads, and GCC's OpenMP would wait for them for ever.
constinit std::atomic<int> fork_depth_of_threads = std::numeric_limits<int>::max();

bool lost_threads_to_fork() { return fork_depth_of_threads < fork_depth(); }

// Empty if there is no memory. One thread then does the work, so that a kernel that needs no
// scratch cannot fail half-way through a series of writes in place.
std::vector<Tasks::Range> partition(int64_t count, int threads) try {
  std::vector<Tasks::Range> ranges(std::min<int64_t>(threads, count));
  for (int64_t i = 0; i < std::ssize(ranges); ++i) {
    ranges[i].begin = count * i / std::ssize(ranges);
    ranges[i].end = count * (i + 1) / std::ssize(ranges);
  }
  return ranges;
} catch (const std::bad_alloc&) {
  return {};
}

}  // namespace

std::optional<int64_t> Tasks::next() {
  Range& own = ranges_[own_];
  if (const std::scoped_lock lock(own.mutex); own.size() > 0) return own.begin++;

  for (size_t step = 1; step < ranges_.size(); ++step) {
    Range& victim = ranges_[(own_ + step) % ranges_.size()];
    if (victim.size() <= 0) continue;  // Or every thread would contend for every lock as the region ends.
    const std::scoped_lock lock(own.mutex, victim.mutex);
    if (victim.size() == 0) continue;
    own.end = victim.end.load();
    own.begin = victim.end = victim.begin + (victim.size() / 2);
    return own.begin++;
  }
  return std::nullopt;
}

int64_t Tasks::take_following(int64_t max_count) {
  Range& own = ranges_[own_];
  const std::scoped_lock lock(own.mutex);
  // A quarter stays, for other threads to steal.
  const int64_t taken = std::min(max_count, own.size() - (ranges_.size() > 1 ? (own.size() + 2) / 4 : 0));
  own.begin += taken;
  return taken;
}

int available_threads() { return lost_threads_to_fork() || omp_in_parallel() != 0 ? 1 : num_threads(); }

void run_workers(int64_t count, int threads, const void* worker, void (*call)(const void*, Tasks&)) {
  if (count == 0) return;
  std::vector<Tasks::Range> ranges;
  if (count > 1 && threads > 1) ranges = partition(count, threads);
  if (ranges.empty()) {
    Tasks::Range all;
    all.end = count;
    Tasks tasks({&all, 1}, 0);
    return call(worker, tasks);
  }

  fork_depth_of_threads.store(fork_depth(), std::memory_order_relaxed);
  std::exception_ptr failure;
  // Threads with no range still join: OpenMP would end them if the team shrank, and start them again later.
#pragma omp parallel num_threads(threads) default(shared)
  if (const auto thread = static_cast<size_t>(omp_get_thread_num()); thread < ranges.size()) {
    try {
      Tasks tasks(ranges, thread);
      call(worker, tasks);
    } catch (...) {
#pragma omp critical(backreel_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace backreel::detail::cpu
