#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>

namespace backreel::detail::cpu {

// One thread's work-stealing queue of numbered tasks. Each thread starts on a fixed range of its own, so that
// consecutive ops find their rows in the same core's cache. It then steals half of what another has left.
class Tasks {
 public:
  struct alignas(64) Range {
    std::mutex mutex;  // Held to write. Reads need no lock.
    std::atomic<int64_t> begin = 0, end = 0;

    int64_t size() const { return end - begin; }
  };

  Tasks(std::span<Range> ranges, size_t own) : ranges_(ranges), own_(own) {}

  std::optional<int64_t> next();
  // Also takes up to `max_count` of the tasks that follow the last one, and returns how many.
  int64_t take_following(int64_t max_count);

 private:
  std::span<Range> ranges_;
  size_t own_;
};

// How many threads a region that starts here may have. Inside another region that is 1.
int available_threads();

void run_workers(int64_t count, int threads, const void* worker, void (*call)(const void*, Tasks&));

// Calls worker(tasks) on up to `threads` threads, which is 1 or available_threads(). Between them they get
// each task below `count` once. An exception reaches the caller.
template <class Worker>
void share_tasks(int64_t count, int threads, const Worker& worker) {
  run_workers(count, threads, &worker,
              [](const void* erased, Tasks& tasks) { (*static_cast<const Worker*>(erased))(tasks); });
}

}  // namespace backreel::detail::cpu
