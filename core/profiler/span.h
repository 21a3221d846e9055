#pragma once

#include <backreel/tensor.h>

#include <atomic>
#include <string_view>

#include "core/tensor/storage_observer.h"

// The hooks for profilers and NVTX. With no listener, each scope costs a few instructions.
namespace backreel::detail {

inline constinit std::atomic<int> running_profilers = 0;
// The running profilers, plus 1 for an NVTX tool, which is assumed until the first span has checked for it.
inline constinit std::atomic<int> span_listeners = 1;

// How deep this thread is inside the library's calls, whether or not a profiler runs. It is set to 0 around a
// user's function that the library calls.
inline constinit thread_local int open_spans = 0;
inline bool is_in_users_code() { return open_spans == 0; }

// One call of an op, and an NVTX range. Profilers count it as part of any other op's span that it lies in.
class Span {
 public:
  enum class Kind {
    forward,
    backward,
    region,  // Around other spans, and charged only with the time outside them.
  };

  [[nodiscard]] explicit Span(std::string_view name, Kind kind = Kind::forward)
      : state_(span_listeners.load(std::memory_order_relaxed) > 0 ? open(name, kind) : State::off) {
    ++open_spans;
    StorageObserver::notify(&StorageObserver::given, name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    --open_spans;
    if (state_ != State::off) close(state_);
  }

 private:
  enum class State : uint8_t { off, unprofiled, profiled };

  static State open(std::string_view name, Kind kind);
  static void close(State state) noexcept;

  State state_;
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
