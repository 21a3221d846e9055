#pragma once

#include <string>

#include "core/util/message.h"

// NVIDIA's driver, below the CUDA runtime.
namespace backreel::detail::gpu {

// By its exported name. Linking to the driver would keep a program from starting on a machine that has none.
void* find_in_driver(const char* name);

template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(find_in_driver(name));
}

// CUDA does not work in the child of a process that has started it, and our locks may be held there.
void refuse_gpus_after_fork();

// Versions are as CUDA gives them: 12050 for 12.5.
inline std::string why_driver_is_too_old(int driver_version, int built_with) {
  const auto dotted = [](int version) { return message(version / 1000, '.', version % 1000 / 10); };
  return message("the NVIDIA driver supports CUDA ", dotted(driver_version),
                 ", but backreel was built with CUDA ", dotted(built_with), ". Install a driver for CUDA ",
                 built_with / 1000, " or later, or build with an older toolkit");
}

}  // namespace backreel::detail::gpu
