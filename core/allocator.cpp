#include "allocator.h"

#include <backreel/error.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "message.h"

namespace backreel::detail {

CachingAllocator::CachingAllocator(MemorySource& source, std::string device_name, size_t soft_limit)
    : source_(source), device_name_(std::move(device_name)), soft_limit_(soft_limit) {}

MemoryStats CachingAllocator::stats() const {
  const std::scoped_lock lock(mutex_);
  return {.live_bytes = live_bytes_, .peak_bytes = peak_bytes_, .cached_bytes = cached_bytes_};
}

void CachingAllocator::reset_peak() { peak_bytes_ = live_bytes_.load(); }

void CachingAllocator::empty_cache() {
  const std::scoped_lock lock(mutex_);
  release_cached();
}

// Eight classes to a doubling let changing shapes share blocks. The cap keeps a huge tensor from
// failing for its padding.
size_t CachingAllocator::size_class(size_t bytes) {
  const size_t step = std::clamp(std::bit_floor(bytes) / 8, size_t{64}, size_t{64} << 20U);
  return (bytes + step - 1) / step * step;
}

CachingAllocator::Block CachingAllocator::take(size_t bytes, Fit fit) {
  if (bytes == 0) return {};
  if (before_each_block != nullptr) before_each_block();
  const bool debug = memory_debug();
  const bool cacheable = !debug && fit == Fit::size_class;
  const size_t size = cacheable ? size_class(bytes) : bytes;
  PrivatePool* pool = PrivatePool::serving(*this);
  if (pool != nullptr && pool->is_bypassed) return take_shared(size, cacheable);
  const Block block = pool != nullptr && pool->free_.contains(size) ? pool->free_.extract(size).mapped()
                                                                    : take_shared(size, cacheable);
  if (debug) source_.poison(block.data, block.bytes);
  return block;
}

CachingAllocator::Block CachingAllocator::borrow(void* room, size_t bytes) {
  count_live(bytes);
  return {.data = room, .bytes = bytes, .kind = Block::Kind::borrowed};
}

void CachingAllocator::give_back(const Block& block) noexcept {
  if (block.data == nullptr) return;
  if (block.kind == Block::Kind::borrowed) {
    live_bytes_ -= block.bytes;
    return;
  }
  PrivatePool* pool = PrivatePool::serving(*this);
  if (pool == nullptr) return give_back_shared(block);
  try {
    pool->free_.emplace(block.bytes, block);
  } catch (const std::bad_alloc&) {
    pool->has_lost_block = true;
    give_back_shared(block);
  }
}

CachingAllocator::Block CachingAllocator::take_shared(size_t bytes, bool cacheable) {
  Block block{.bytes = bytes, .kind = cacheable ? Block::Kind::cached : Block::Kind::uncached};
  const std::scoped_lock lock(mutex_);
  if (cacheable) block.data = reuse(bytes);
  if (block.data == nullptr) block.data = acquire(bytes);
  count_live(bytes);
  return block;
}

void CachingAllocator::give_back_shared(const Block& block) noexcept {
  const std::scoped_lock lock(mutex_);
  live_bytes_ -= block.bytes;
  if (block.kind == Block::Kind::uncached) return source_.release(block.data);
  try {
    cached_[block.bytes].push_back(block.data);
    cached_bytes_ += block.bytes;
  } catch (const std::bad_alloc&) {
    source_.release(block.data);
  }
}

void CachingAllocator::count_live(size_t bytes) {
  const size_t live = live_bytes_ += bytes;
  size_t peak = peak_bytes_;
  while (peak < live && !peak_bytes_.compare_exchange_weak(peak, live)) {
  }
}

void* CachingAllocator::reuse(size_t bytes) {
  const auto found = cached_.find(bytes);
  if (found == cached_.end() || found->second.empty()) return nullptr;
  void* data = found->second.back();
  found->second.pop_back();
  cached_bytes_ -= bytes;
  return data;
}

void* CachingAllocator::acquire(size_t bytes) {
  if (live_bytes_ + cached_bytes_ + bytes > soft_limit_) release_cached();
  if (void* data = source_.acquire(bytes)) return data;
  release_cached();
  if (void* data = source_.acquire(bytes)) return data;
  throw OutOfMemory(message("allocate: ", device_name_, " is out of memory: needed ", bytes, " bytes, with ",
                            live_bytes_.load(), " live (peak ", peak_bytes_.load(),
                            ") and the cache emptied"));
}

void CachingAllocator::release_cached() {
  for (const auto& [bytes, blocks] : cached_) {
    for (void* block : blocks) source_.release(block);
  }
  cached_.clear();
  cached_bytes_ = 0;
}

PrivatePool::~PrivatePool() {
  for (const auto& [bytes, block] : free_) allocator_.give_back(block);
}

}  // namespace backreel::detail
