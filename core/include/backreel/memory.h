#pragma once

#include <backreel/device.h>

#include <cstddef>

namespace backreel {

/// A device's memory use, counted in whole blocks, which are at most an eighth larger than requested.
struct MemoryStats {
  std::size_t live_bytes = 0;    ///< Held by tensors and running kernels.
  std::size_t peak_bytes = 0;    ///< The maximum of `live_bytes`.
  std::size_t cached_bytes = 0;  ///< Freed, and kept for reuse.
};

/// What the device's allocator holds now. It does not wait for a GPU.
MemoryStats memory_stats(Device device);

/// Lowers the peak to what is live now.
void reset_peak_memory(Device device);

/// Releases cached blocks to the system.
void empty_cache(Device device);

/// Sets a function to call when an allocation has failed, before its last try: to empty another library's
/// cache, say. It may run on any thread, inside any op. Null removes it.
void set_out_of_memory_handler(void (*handler)());

/// How many more bytes of the host's memory this process can fill: what Linux calls available, within what is
/// left of a container's limit. Past that an allocation may still succeed, and the process be killed.
std::size_t available_host_memory();

/// In debug mode every buffer is fresh from the system, exactly sized and filled with NaN, so that stray
/// and uninitialised reads show. BACKREEL_DEBUG_MEMORY=1 turns it on from the start.
void set_memory_debug(bool on);
/// Whether debug mode is on.
bool memory_debug();

}  // namespace backreel
