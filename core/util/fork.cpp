#include "core/util/fork.h"

#include <pthread.h>

#include <chrono>
#include <thread>

namespace backreel::detail {
namespace {

using namespace std::chrono_literals;

constexpr int kForking = -1;

constinit std::atomic<int> guarded_threads = 0;  // Or kForking.
constinit std::atomic<int> waiting_forks = 0;
constinit thread_local int own_guards = 0;
constinit int depth = 0;

// A fork from inside a guard does not wait, since the others may be waiting for this thread. NVIDIA's driver
// makes one as it starts, to run a program.
void before_fork() {
  if (own_guards++ > 0) return;
  ++waiting_forks;
  for (int none = 0; !guarded_threads.compare_exchange_strong(none, kForking); none = 0) {
    std::this_thread::sleep_for(10us);
  }
  --waiting_forks;
}

void in_parent() {
  if (--own_guards == 0) guarded_threads = 0;
}

void in_child() {
  ++depth;
  waiting_forks = 0;
  guarded_threads = --own_guards > 0 ? 1 : 0;
}

[[maybe_unused]] const int registered = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

void ForkGuard::enter() noexcept {
  if (own_guards++ > 0) return;
  // It yields to a waiting fork, so that busy threads cannot starve it. But only for a time, since a guarded
  // thread may be waiting for this one.
  for (int attempt = 0; attempt < 100 && waiting_forks > 0; ++attempt) std::this_thread::sleep_for(100us);
  for (;;) {
    int threads = guarded_threads;
    if (threads == kForking) {
      std::this_thread::sleep_for(100us);
    } else if (guarded_threads.compare_exchange_weak(threads, threads + 1)) {
      return;
    }
  }
}

void ForkGuard::leave() noexcept {
  if (--own_guards == 0) --guarded_threads;
}

int fork_depth() { return depth; }

}  // namespace backreel::detail
