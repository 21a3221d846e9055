#pragma once

#include "core/kernels/host_device.h"
#include "core/runtime/buffer.h"

struct CUstream_st;  // What cudaStream_t points to.

// What code that launches kernels may ask of a GPU. GpuRuntime's own header would add 3 s to each file's
// compile.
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

const GpuTraits& traits_of(Gpu device);
CUstream_st* stream_of(Gpu device);
CachingAllocator& allocator_of(Gpu device);

// Atomic counters on the GPU. They are zero when a kernel starts, and it must leave them so.
constexpr int kArrivalCounters = 1024;
struct Counters {
  unsigned long long* tiles;  // For a persistent kernel's tile scheduler.
  unsigned* arrivals;         // By one of these a group of blocks finds its last to finish.
};
Counters counters_of(Gpu device);

// A workspace for kernels. It may go out of scope once they are launched, as the stream keeps its order.
template <class T>
class Scratch {
 public:
  Scratch(Gpu device, int64_t count)
      : buffer_(allocator_of(device), static_cast<size_t>(count) * sizeof(T)) {}

  T* data() const { return buffer_.data<T>(); }

 private:
  Buffer buffer_;
};

}  // namespace backreel::detail::gpu
