#include <backreel/memory.h>

#include <atomic>
#include <cstdlib>
#include <string_view>

#include "core/cpu/quota.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/util/fork.h"

namespace backreel {
namespace {

std::atomic<bool>& debug_flag() {
  return detail::made_once([] {
    const char* setting = std::getenv("BACKREEL_DEBUG_MEMORY");
    return std::atomic<bool>(setting != nullptr && *setting != '\0' && std::string_view(setting) != "0");
  });
}

}  // namespace

MemoryStats memory_stats(Device device) { return detail::runtime(device).allocator().stats(); }
void reset_peak_memory(Device device) { detail::runtime(device).allocator().reset_peak(); }

void empty_cache(Device device) {
  detail::refuse_waiting_in_capture("empty_cache", device);
  detail::runtime(device).allocator().empty_cache();
}

void set_out_of_memory_handler(void (*handler)()) { detail::out_of_memory_handler = handler; }

std::size_t available_host_memory() { return detail::cpu::available_memory(); }

void set_memory_debug(bool on) { debug_flag() = on; }
bool memory_debug() { return debug_flag(); }

}  // namespace backreel
