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
  std::string name;
  bool backward = false;
  std::int64_t calls = 0;
  double host_seconds = 0;
  /// In its kernels and copies.
  double device_seconds = 0;
  /// Of the tensors that each of those was given.
  std::int64_t bytes = 0;
};

/// What a Profiler saw.
class Profile {
 public:
  /// Most device time first.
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

/// Times the ops of all threads, from when it is made until `stop` or its end.
/// BACKREEL_PROFILE=1 profiles a whole program, and BACKREEL_PROFILE=FILE also writes the trace.
class Profiler {
 public:
  [[nodiscard]] Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// Waits for the kernels that it saw. Further calls return the same profile.
  Profile stop();

 private:
  std::shared_ptr<detail::ProfileLog> log_;
};

}  // namespace backreel
