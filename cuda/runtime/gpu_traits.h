#pragma once

namespace backreel::detail::gpu {

// What host code may know of a GPU when it chooses a kernel.
struct GpuTraits {
  int multiprocessors;
  int compute_capability;  // As 90 for 9.0.
  int shared_bytes_per_block;
  int f32_to_f64_ratio = 2;     // Of their throughputs. Consumer cards have 32 or 64.
  int access_window_bytes = 0;  // The largest L2 access policy window.

  // Shared memory per block, for this many resident blocks per SM. CUDA reserves 1 KiB for each.
  int shared_bytes_for_each(int blocks) const {
    return ((shared_bytes_per_block + 1024) / blocks / 128 * 128) - 1024;
  }
};

// How many GpuRuntime::arrival_counters there are.
constexpr int kArrivalCounters = 1024;

}  // namespace backreel::detail::gpu
