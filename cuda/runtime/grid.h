#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/kernels/host_device.h"

namespace backreel::detail::gpu {

// Where a kernel has no reason to want another size.
constexpr int kBlockThreads = 256;
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();
constexpr size_t kSharedBytesWithoutAsking = 48 << 10;

struct Grid {
  int64_t blocks;
  int threads = kBlockThreads;
  size_t shared_bytes =
      0;  // A kernel that asks for over 48 KiB declares no shared variables of a fixed size.
  // From sm_90, blocks may start while the previous kernel ends, and must wait for it themselves.
  bool pdl = false;
  // Blocks that wait for each other need that. The launch fails if the GPU cannot hold them all.
  bool cooperative = false;
  // Memory that the L2 cache should drop before all else, as far as the GPU's largest window reaches.
  const void* read_once = nullptr;
  size_t read_once_bytes = 0;
};

// `arguments` holds the address of each.
void launch_untyped(Gpu device, const Grid& grid, const void* kernel, const void** arguments);

}  // namespace backreel::detail::gpu
