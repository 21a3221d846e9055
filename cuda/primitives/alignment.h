#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail::gpu {

// The widest load or store of one instruction.
constexpr int kPackBytes = 16;
constexpr int kCacheLineBytes = 128;

// True of null, which stands for an absent argument.
BACKREEL_HOST_DEVICE bool is_aligned(const void* data, size_t bytes = kPackBytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

}  // namespace backreel::detail::gpu
