#pragma once

#include <cstddef>
#include <cstdint>
#include <forward_list>

namespace backreel::detail::cpu {

// A kernel's workspace on one thread, until the end of a scope. A thread gets the same addresses every
// time, so they stay in its core's cache.
class Scratch {
 public:
  // For all of a thread's scopes together. Asking for more is a bug, and throws.
  static constexpr int64_t kMaxBytes = int64_t{8} << 20;

  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Uninitialised, and aligned to a cache line.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  void* take_bytes(int64_t bytes);

  int64_t used_before_;
  std::forward_list<void*> debug_blocks_;
};

}  // namespace backreel::detail::cpu
