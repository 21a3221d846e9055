#include "core/cpu/quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>

namespace backreel::detail::cpu {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

using LimitOf = double (*)(const std::string& group);

// Version 1 says "no limit" with -1, and version 2 with a word, which reads as 0.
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
  double least = kUnlimited;
  for (const char* file : {"/memory.max", "/memory.high", "/memory.limit_in_bytes"}) {
    double bytes = 0;
    std::ifstream(group + file) >> bytes;
    if (bytes > 0) least = std::min(least, bytes);
  }
  return least;
}

// A parent's limit binds its children. And a container may see its own group at the top of the mount,
// whatever the path says.
double least_on_path(const std::string& mount, std::string path, LimitOf limit_of) {
  double least = limit_of(mount);
  for (; path.starts_with('/'); path.erase(path.rfind('/'))) least = std::min(least, limit_of(mount + path));
  return least;
}

double least_limit(const std::string& root, const std::string& controller, LimitOf limit_of) {
  std::ifstream groups(root + "/proc/self/cgroup");
  const std::string mounts = root + "/sys/fs/cgroup/";
  const std::string listed = "," + controller + ",";
  double least = kUnlimited;
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    // Version 2 lists no controllers, and is mounted at the top.
    if (controllers.empty() || ("," + controllers + ",").find(listed) != std::string::npos) {
      least = std::min(least, least_on_path(mounts + controllers, path, limit_of));
    }
  }
  return least;
}

}  // namespace

std::optional<int> processor_quota(const std::string& root) {
  const double least = least_limit(root, "cpu", processors_of);
  if (least >= std::numeric_limits<int>::max()) return std::nullopt;
  return static_cast<int>(std::ceil(least));
}

std::optional<size_t> memory_quota(const std::string& root) {
  const double least = least_limit(root, "memory", bytes_of);
  // Version 1 says "no limit" with nearly 2^63.
  return least < 0x1p62 ? std::optional(static_cast<size_t>(least)) : std::nullopt;
}

}  // namespace backreel::detail::cpu
