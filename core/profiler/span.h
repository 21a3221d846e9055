#pragma once

#include <backreel/tensor.h>

#include <atomic>
#include <string_view>

#include "core/tensor/storage_observer.h"

// What the library tells profilers. With none running, each scope costs a few instructions.
namespace backreel::detail {

// It starts at 1, so that the first scope looks at the environment.
inline constinit std::atomic<int> running_profilers = 1;

// How deep this thread is inside the library's calls, whether or not a profiler runs. It is set to 0 around a
// user's function that the library calls.
inline constinit thread_local int open_spans = 0;
inline bool is_in_users_code() { return open_spans == 0; }

// One call of an op. Inside another op's span it does nothing.
class Span {
 public:
  enum class Kind {
    forward,
    backward,
    // Around other spans, and charged only with what they leave.
    region,
  };

  [[nodiscard]] explicit Span(std::string_view name, Kind kind = Kind::forward)
      : is_open_(running_profilers.load(std::memory_order_relaxed) > 0 && open(name, kind)) {
    ++open_spans;
    StorageObserver::tell_all(&StorageObserver::given, name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    --open_spans;
    if (is_open_) close();
  }

 private:
  static bool open(std::string_view name, Kind kind);
  static void close() noexcept;

  bool is_open_;
};

// Around the submission of a kernel or a copy, which it charges to the thread's innermost span.
class DeviceSpan {
 public:
  [[nodiscard]] explicit DeviceSpan(Device device)
      : is_open_(running_profilers.load(std::memory_order_relaxed) > 0 && open(device)) {}
  DeviceSpan(const DeviceSpan&) = delete;
  DeviceSpan& operator=(const DeviceSpan&) = delete;
  ~DeviceSpan() {
    if (is_open_) close();
  }

 private:
  static bool open(Device device);
  static void close() noexcept;

  bool is_open_;
};

// Before a kernel that is given a whole tensor, but reads or writes at most so many of its elements.
void touches_only(const Tensor& tensor, int64_t elements);

}  // namespace backreel::detail
