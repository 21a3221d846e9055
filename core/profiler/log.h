#pragma once

#include <backreel/profiler.h>

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/runtime/runtime.h"

namespace backreel::detail {

using ProfileClock = std::chrono::steady_clock;

// An op's name, and whether it is its backward.
using OpKey = std::pair<std::string, bool>;

inline std::string display_name(std::string_view op, bool is_backward) {
  return std::string(op) + (is_backward ? " backward" : "");
}

struct HostCall {
  OpKey op;
  int thread;
  ProfileClock::time_point start;
  ProfileClock::duration length;
  ProfileClock::duration own_length;  // Without the spans inside it.
  int64_t bytes;
};

// A kernel or a copy on a GPU, which may not have run yet.
struct QueuedWork {
  OpKey op;
  Device device;
  std::shared_ptr<const Event> start, end;
};

// What one profiler has seen. It is not thread-safe.
class ProfileLog {
 public:
  void add(const HostCall& call);
  void add(const QueuedWork& work);
  void add_cpu_work(const OpKey& op, ProfileClock::duration length);

  // Waits for the GPUs, and aligns their timelines with the host's clock.
  void finish();

  std::vector<OpProfile> ops() const;
  void write_trace(std::ostream& out) const;

 private:
  struct TraceEvent {
    const OpProfile* op;
    int track;  // A thread's number from 0, or -1 minus a GPU's.
    double start, seconds;
    int64_t bytes;
  };

  // The elapsed time between distant CUDA events loses precision, so each is timed from the one before it.
  struct Timeline {
    std::deque<QueuedWork> queued;
    std::shared_ptr<const Event> last;
    double seconds_at_last = 0;

    double advance_to(const std::shared_ptr<const Event>& event);
  };

  OpProfile& row(const OpKey& op);
  void keep(const TraceEvent& event);
  void resolve_oldest(Timeline& timeline);
  double seconds_at(ProfileClock::time_point time) const;

  ProfileClock::time_point start_ = ProfileClock::now();
  std::map<OpKey, OpProfile> rows_;
  std::vector<TraceEvent> events_;
  std::map<int, Timeline> timelines_;  // By GPU.
};

// Spans go to each log between these two calls.
void start_logging(ProfileLog& log);
void stop_logging(ProfileLog& log);

// Starts the profiler that BACKREEL_PROFILE asks for, if any. Call it once.
void start_profiler_from_environment();
// atexit handlers run in reverse, so that profiler registers again after CUDA's, which shuts the GPU down.
void report_before_gpu_ends();

}  // namespace backreel::detail
