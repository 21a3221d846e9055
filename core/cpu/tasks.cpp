#include "core/cpu/tasks.h"

#include <backreel/threads.h>

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <limits>
#include <vector>

#include "core/util/fork.h"

namespace backreel::detail::cpu {
namespace {

// A child process has none of its parent's threads, and GCC's OpenMP would wait for them for ever.
constinit std::atomic<int> fork_depth_of_threads = std::numeric_limits<int>::max();

bool lost_threads_to_fork() { return fork_depth_of_threads < fork_depth(); }

// None if there is no memory for them. One thread can still do the work, and so a kernel that needs no
// scratch cannot fail half-way through a series of writes in place.
std::vector<Tasks::Share> deal_shares(int64_t count, int threads) try {
  std::vector<Tasks::Share> shares(std::min<int64_t>(threads, count));
  for (int64_t i = 0; i < std::ssize(shares); ++i) {
    shares[i].begin = count * i / std::ssize(shares);
    shares[i].end = count * (i + 1) / std::ssize(shares);
  }
  return shares;
} catch (const std::bad_alloc&) {
  return {};
}

}  // namespace

std::optional<int64_t> Tasks::next() {
  Share& own = shares_[own_];
  if (const std::scoped_lock lock(own.mutex); own.size() > 0) return own.begin++;

  for (size_t step = 1; step < shares_.size(); ++step) {
    Share& other = shares_[(own_ + step) % shares_.size()];
    if (other.size() <= 0) continue;  // Or every thread would queue for every lock as the region ends.
    const std::scoped_lock lock(own.mutex, other.mutex);
    if (other.size() == 0) continue;
    own.end = other.end.load();
    own.begin = other.end = other.begin + (other.size() / 2);
    return own.begin++;
  }
  return std::nullopt;
}

int64_t Tasks::take_following(int64_t most) {
  Share& own = shares_[own_];
  const std::scoped_lock lock(own.mutex);
  // Half stays, for threads that finish early.
  const int64_t taken = std::min(most, shares_.size() > 1 ? (own.size() + 1) / 2 : own.size());
  own.begin += taken;
  return taken;
}

int available_threads() { return lost_threads_to_fork() || omp_in_parallel() != 0 ? 1 : num_threads(); }

void run_workers(int64_t count, int threads, const void* worker, void (*call)(const void*, Tasks&)) {
  if (count == 0) return;
  std::vector<Tasks::Share> shares;
  if (count > 1 && threads > 1) shares = deal_shares(count, threads);
  if (shares.empty()) {
    Tasks::Share all;
    all.end = count;
    Tasks tasks({&all, 1}, 0);
    return call(worker, tasks);
  }

  fork_depth_of_threads.store(fork_depth(), std::memory_order_relaxed);
  std::exception_ptr failure;
  // Threads with no share still join: OpenMP would end them if the team shrank, and start them again later.
#pragma omp parallel num_threads(threads) default(shared)
  if (const auto thread = static_cast<size_t>(omp_get_thread_num()); thread < shares.size()) {
    try {
      Tasks tasks(shares, thread);
      call(worker, tasks);
    } catch (...) {
#pragma omp critical(backreel_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace backreel::detail::cpu
