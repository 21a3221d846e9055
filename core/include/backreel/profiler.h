#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

namespace backreel {

namespace detail {
class ProfileLog;
}

/// All the calls of one op, forward or backward. An op that another op calls counts as part of that one.
struct OpProfile {
  std::string name;           ///< For a custom op, the one given to `record`.
  bool backward = false;      ///< Whether these are calls of its backward.
  std::int64_t calls = 0;     ///< The times and bytes are totals over this many calls.
  double host_seconds = 0;    ///< Spent by the calling thread. On the CPU that includes the kernels.
  double device_seconds = 0;  ///< Spent in its kernels and copies.
  std::int64_t bytes = 0;     ///< The size of the tensors that those kernels and copies were given.
};

/// A Profiler's results.
class Profile {
 public:
  /// Sorted by device time, longest first.
  const std::vector<OpProfile>& ops() const { return ops_; }
  /// A timeline of its first million calls and kernels, as JSON that Perfetto opens.
  void write_trace(std::ostream& out) const;

 private:
  friend class Profiler;
  explicit Profile(std::shared_ptr<const detail::ProfileLog> log);

  std::shared_ptr<const detail::ProfileLog> log_;
  std::vector<OpProfile> ops_;
};

/// Prints a table, with a row for each op.
std::ostream& operator<<(std::ostream& out, const Profile& profile);

/// Times the ops of all threads, from its construction until `stop` or its destruction.
/// BACKREEL_PROFILE=1 profiles a whole program, and BACKREEL_PROFILE=FILE also writes the trace.
class Profiler {
 public:
  [[nodiscard]] Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// Ends profiling, and waits for the profiled kernels. Further calls return the same profile.
  Profile stop();

 private:
  std::shared_ptr<detail::ProfileLog> log_;
};

}  // namespace backreel
