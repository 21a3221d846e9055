#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/kernels/host_device.h"

namespace backreel::detail::gpu {

// Where a kernel has no reason to want another size.
constexpr int kBlockThreads = 256;
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();
constexpr size_t kMaxSharedBytesWithoutOptIn = 48 << 10;

struct Grid {
  int64_t blocks;
  int threads = kBlockThreads;
  size_t shared_bytes = 0;  // Dynamic. A kernel that asks for over 48 KiB must have no static shared memory.
  // Programmatic dependent launch (sm_90 on): it must call pdl_wait before it touches global memory.
  bool pdl = false;
  // Cooperative launch, for blocks that wait for each other. It fails unless all can be resident at once.
  bool cooperative = false;
  // Memory that L2 should evict first: a streaming access policy window, clamped to the GPU's largest.
  const void* read_once = nullptr;
  size_t read_once_bytes = 0;
};

// `arguments` holds the address of each.
void launch_untyped(Gpu device, const Grid& grid, const void* kernel, const void** arguments);

}  // namespace backreel::detail::gpu
