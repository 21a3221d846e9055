#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace backreel::detail::cpu {

// The process's cgroup CPU quota, if any, in processors, rounded up. `root` holds /proc and /sys.
std::optional<int> processor_quota(const std::string& root = "");
// The same for its memory, in bytes.
std::optional<size_t> memory_quota(const std::string& root = "");
// The machine's available memory, or what the process leaves of its quota if that is less.
size_t available_memory(const std::string& root = "");

}  // namespace backreel::detail::cpu
