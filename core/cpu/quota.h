#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace backreel::detail::cpu {

// How many processors' time the control groups of this process allow it, rounded up. Empty if they set no
// limit. `root` is where /proc and /sys are found.
std::optional<int> processor_quota(const std::string& root = "");
// The same for its memory, in bytes.
std::optional<size_t> memory_quota(const std::string& root = "");

}  // namespace backreel::detail::cpu
