#include "core/cpu/scratch.h"

#include <backreel/error.h>

#include "core/kernels/host_device.h"
#include "core/runtime/runtime.h"
#include "core/util/message.h"

namespace backreel::detail::cpu {
namespace {

constexpr int64_t kCacheLine = 64;

// Trivially destructible, so a static's destructor can still use them after the thread's own have run.
constinit thread_local char* arena = nullptr;
constinit thread_local int64_t used = 0;

struct ArenaOwner {
  ~ArenaOwner() {
    cpu_runtime().release(arena);
    arena = nullptr;
  }
};

char* acquire(int64_t bytes) {
  void* block = cpu_runtime().acquire(bytes);
  if (block != nullptr || bytes == 0) return static_cast<char*>(block);
  throw OutOfMemory(message("allocate: cpu is out of memory: needed ", bytes, " bytes of scratch"));
}

// The system backs only the pages that are touched, which may be of 2 MB each.
char* arena_of_this_thread() {
  if (arena != nullptr) return arena;
  thread_local const ArenaOwner owner;
  arena = acquire(Scratch::kMaxBytes);
  return arena;
}

}  // namespace

Scratch::Scratch() : used_before_(used) {}

Scratch::~Scratch() {
  used = used_before_;
  for (void* block : debug_blocks_) cpu_runtime().release(block);
}

void* Scratch::take_bytes(int64_t bytes) {
  if (before_each_block != nullptr) before_each_block();
  const int64_t offset = used;
  used += round_up(bytes, kCacheLine);
  if (used > kMaxBytes) {
    throw Error(message("internal error: a CPU kernel asked for ", used, " bytes of scratch"));
  }
  if (!memory_debug()) return arena_of_this_thread() + offset;

  // Poisoned, and of the exact size, so that a sanitizer sees an overrun.
  void*& block = debug_blocks_.emplace_front();
  block = acquire(bytes);
  if (bytes > 0) cpu_runtime().poison(block, bytes);
  return block;
}

}  // namespace backreel::detail::cpu
