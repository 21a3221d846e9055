#pragma once

#include <backreel/memory.h>

#include <atomic>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/runtime/buffer.h"
#include "core/util/fork.h"

namespace backreel::detail {

// Where an allocator gets its blocks.
class MemorySource {
 public:
  virtual ~MemorySource() = default;

  // Null when out of memory.
  virtual void* acquire(size_t bytes) = 0;
  virtual void release(void* block) noexcept = 0;
  // Sets every bit, which is a NaN in all the float types.
  virtual void poison(void* block, size_t bytes) = 0;
};

// For tests, which throw from it. It is called before any block is taken, a CPU kernel's scratch included.
inline void (*before_each_block)() = nullptr;

inline constinit std::atomic<void (*)()> out_of_memory_handler = nullptr;

// Keeps freed blocks by size class. A block can be handed out again at once, because each device runs
// its work in order, on one stream.
class CachingAllocator {
 public:
  // A GPU fails a request that does not fit. A host overcommits and kills the process later, so it passes a
  // `memory_limit`, and the cache then stays near the size of what is in use.
  CachingAllocator(MemorySource& source, std::string device_name, std::optional<size_t> memory_limit);
  ~CachingAllocator() { empty_cache(); }

  MemoryStats stats() const;
  void reset_peak();
  void empty_cache();

  static size_t size_class(size_t bytes);

 private:
  friend class Buffer;
  friend class PrivatePool;

  Block take(size_t bytes, Fit fit);
  void give_back(const Block& block) noexcept;
  Block take_shared(size_t bytes, bool cacheable);
  void give_back_shared(const Block& block) noexcept;
  void count_live(size_t bytes);
  void* reuse(size_t bytes);
  bool would_hold_too_much(size_t bytes) const;
  void reuse_nearby(Block& block);
  size_t held_bytes() const { return live_bytes_ + spare_bytes_ + cached_bytes_; }
  size_t max_held_bytes(size_t needed) const;
  void* acquire(size_t bytes);
  void release_cached();

  MemorySource& source_;
  std::string device_name_;
  std::optional<size_t> memory_limit_;
  std::atomic<size_t> live_bytes_ = 0, peak_bytes_ = 0;
  mutable ForkSafeMutex mutex_;  // For the cache.
  size_t cached_bytes_ = 0, spare_bytes_ = 0;
  size_t max_live_bytes_ = 0;  // Since the user last emptied the cache.
  std::unordered_map<size_t, std::vector<void*>> cached_;
};

// A captured graph goes on using the blocks that were freed during its capture. So while a thread has a pool,
// the blocks that it frees are reused by that thread alone, and count as live until the pool is destroyed.
class PrivatePool {
 public:
  explicit PrivatePool(CachingAllocator& allocator) : allocator_(allocator) {}
  PrivatePool(const PrivatePool&) = delete;
  PrivatePool& operator=(const PrivatePool&) = delete;
  ~PrivatePool();

  static constinit inline thread_local PrivatePool* of_this_thread = nullptr;
  // For a block that no captured work may have written to, poison included.
  bool is_bypassed = false;
  // The host had no memory to list a freed block, which went to the shared cache. The graph must not run.
  bool has_lost_block = false;

 private:
  friend class CachingAllocator;

  static PrivatePool* serving(const CachingAllocator& allocator) {
    return of_this_thread != nullptr && &of_this_thread->allocator_ == &allocator ? of_this_thread : nullptr;
  }

  CachingAllocator& allocator_;
  std::unordered_multimap<size_t, Block> free_;
};

}  // namespace backreel::detail
