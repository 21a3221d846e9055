#include "core/cpu/quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>

namespace backreel::detail::cpu {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

using LimitOf = double (*)(const std::string& group);

// cgroup v1 says "no limit" with -1, and v2 with "max", which parses as 0.
double processors_of(const std::string& group) {
  double time = 0;
  double period = 0;
  if (std::ifstream both{group + "/cpu.max"}) {
    both >> time >> period;
  } else {
    std::ifstream(group + "/cpu.cfs_quota_us") >> time;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? time / period : kUnlimited;
}

// Past memory.high a process is not killed, but is slowed to a crawl.
double bytes_of(const std::string& group) {
  double smallest = kUnlimited;
  for (const char* file : {"/memory.max", "/memory.high", "/memory.limit_in_bytes"}) {
    double bytes = 0;
    std::ifstream(group + file) >> bytes;
    if (bytes > 0) smallest = std::min(smallest, bytes);
  }
  return smallest;
}

// A parent's limit binds its children. And a container may see its own group at the top of the mount,
// whatever the path says.
double smallest_on_path(const std::string& mount, std::string path, LimitOf limit_of) {
  double smallest = limit_of(mount);
  for (; path.starts_with('/'); path.erase(path.rfind('/'))) {
    smallest = std::min(smallest, limit_of(mount + path));
  }
  return smallest;
}

double smallest_limit(const std::string& root, const std::string& controller, LimitOf limit_of) {
  std::ifstream groups(root + "/proc/self/cgroup");
  const std::string mounts = root + "/sys/fs/cgroup/";
  const std::string listed = "," + controller + ",";
  double smallest = kUnlimited;
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    // cgroup v2 lists no controllers, and is mounted at the top.
    if (controllers.empty() || ("," + controllers + ",").find(listed) != std::string::npos) {
      smallest = std::min(smallest, smallest_on_path(mounts + controllers, path, limit_of));
    }
  }
  return smallest;
}

// From a line such as "MemAvailable:  1024 kB".
std::optional<size_t> bytes_listed(const std::string& path, const std::string& label) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (size_t kilobytes = 0; word == label && file >> kilobytes) return kilobytes * 1024;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> processor_quota(const std::string& root) {
  const double smallest = smallest_limit(root, "cpu", processors_of);
  if (smallest >= std::numeric_limits<int>::max()) return std::nullopt;
  return static_cast<int>(std::ceil(smallest));
}

std::optional<size_t> memory_quota(const std::string& root) {
  const double smallest = smallest_limit(root, "memory", bytes_of);
  // cgroup v1 says "no limit" with nearly 2^63.
  return smallest < 0x1p62 ? std::optional(static_cast<size_t>(smallest)) : std::nullopt;
}

size_t available_memory(const std::string& root) {
  constexpr size_t kAll = std::numeric_limits<size_t>::max();
  const size_t quota = memory_quota(root).value_or(kAll);
  const size_t used = bytes_listed(root + "/proc/self/status", "RssAnon:").value_or(0);
  return std::min(bytes_listed(root + "/proc/meminfo", "MemAvailable:").value_or(kAll),
                  quota - std::min(used, quota));
}

}  // namespace backreel::detail::cpu
