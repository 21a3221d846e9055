#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>

namespace backreel::detail::cpu {

// One thread's way to the numbered tasks of a parallel region. Each thread starts on a share of its own, so
// that consecutive ops find their rows in the same core's cache. It then takes over half of another's rest.
class Tasks {
 public:
  struct alignas(64) Share {
    std::mutex mutex;  // For changes.
    std::atomic<int64_t> begin = 0, end = 0;

    int64_t size() const { return end - begin; }
  };

  Tasks(std::span<Share> shares, size_t own) : shares_(shares), own_(own) {}

  std::optional<int64_t> next();
  // Also takes up to `most` of the tasks that follow the last one, and says how many.
  int64_t take_following(int64_t most);

 private:
  std::span<Share> shares_;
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
