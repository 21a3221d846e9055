#pragma once

#include <atomic>
#include <mutex>

// A child process has only the thread that called fork. What another thread held then would stay locked, and
// what it was changing half changed.
namespace backreel::detail {

// While one lives, a fork on any other thread waits. They nest, and never wait for each other.
class ForkGuard {
 public:
  [[nodiscard]] ForkGuard() { enter(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard() { leave(); }

 private:
  friend class ForkSafeMutex;

  static void enter() noexcept;
  static void leave() noexcept;
};

// A mutex that a child never finds locked. It adds no constraint on the order of locking.
class ForkSafeMutex {
 public:
  void lock() {
    ForkGuard::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::leave();
  }

 private:
  std::mutex mutex_;
};

// What `make()` returns, made once for each lambda. A plain static has a lock that a child could inherit.
template <class Make>
auto& made_once(const Make& make) {
  static std::atomic<decltype(make())*> finished = nullptr;
  if (auto* value = finished.load(std::memory_order_acquire)) return *value;
  const ForkGuard guard;
  static auto value = make();
  finished.store(&value, std::memory_order_release);
  return value;
}

// How many forks lie between the program's start and this process.
int fork_depth();

}  // namespace backreel::detail
