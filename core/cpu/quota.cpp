#include "cpu/quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>

namespace backreel::detail::cpu {
namespace {

constexpr double kUnlimited = std::numeric_limits<int>::max();

// Version 1 says "no limit" with -1, and version 2 with a word, which reads as 0.
double quota_of(const std::string& group) {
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

// A parent's limit binds its children. And a container may see its own group at the top of the mount,
// whatever the path says.
double least_quota(const std::string& mount, std::string path) {
  double least = quota_of(mount);
  for (; path.starts_with('/'); path.erase(path.rfind('/'))) least = std::min(least, quota_of(mount + path));
  return least;
}

}  // namespace

std::optional<int> processor_quota(const std::string& root) {
  std::ifstream groups(root + "/proc/self/cgroup");
  const std::string mounts = root + "/sys/fs/cgroup/";
  double least = kUnlimited;
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    // Version 2 lists no controllers, and is mounted at the top.
    if (controllers.empty() || ("," + controllers + ",").find(",cpu,") != std::string::npos) {
      least = std::min(least, least_quota(mounts + controllers, path));
    }
  }
  return least < kUnlimited ? std::optional(static_cast<int>(std::ceil(least))) : std::nullopt;
}

}  // namespace backreel::detail::cpu
