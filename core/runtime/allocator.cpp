#include "core/runtime/allocator.h"

#include <backreel/error.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "core/runtime/guest.h"
#include "core/util/message.h"

namespace backreel::detail {

CachingAllocator::CachingAllocator(MemorySource& source, std::string device_name,
                                   std::optional<size_t> memory_limit)
    : source_(source), device_name_(std::move(device_name)), memory_limit_(memory_limit) {}

MemoryStats CachingAllocator::stats() const {
  const std::scoped_lock lock(mutex_);
  return {.live_bytes = live_bytes_, .peak_bytes = peak_bytes_, .cached_bytes = cached_bytes_ + spare_bytes_};
}

void CachingAllocator::reset_peak() { peak_bytes_ = live_bytes_.load(); }

void CachingAllocator::empty_cache() {
  const std::scoped_lock lock(mutex_);
  release_cached();
  max_live_bytes_ = 0;
}

// Eight size classes per power of two let changing shapes share blocks. The cap keeps a huge tensor from
// failing for its padding.
size_t CachingAllocator::size_class(size_t bytes) {
  const size_t step = std::clamp(std::bit_floor(bytes) / 8, size_t{64}, size_t{64} << 20U);
  return (bytes + step - 1) / step * step;
}

Block CachingAllocator::take(size_t bytes, Fit fit) {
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

Block CachingAllocator::take_shared(size_t bytes, bool cacheable) {
  Block block{.bytes = bytes, .kind = cacheable ? Block::Kind::cached : Block::Kind::uncached};
  const std::scoped_lock lock(mutex_);
  if (cacheable) block.data = reuse(bytes);
  if (cacheable && block.data == nullptr && would_hold_too_much(bytes)) reuse_nearby(block);
  if (block.data == nullptr) block.data = acquire(bytes);
  count_live(bytes);
  max_live_bytes_ = std::max(max_live_bytes_, live_bytes_.load());
  return block;
}

void CachingAllocator::give_back_shared(const Block& block) noexcept {
  const std::scoped_lock lock(mutex_);
  live_bytes_ -= block.bytes;
  if (block.kind == Block::Kind::uncached) return source_.release(block.data);
  spare_bytes_ -= block.spare_bytes;
  try {
    cached_[block.bytes + block.spare_bytes].push_back(block.data);
    cached_bytes_ += block.bytes + block.spare_bytes;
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

// Whether a new block would take the memory held well past the peak of live bytes.
bool CachingAllocator::would_hold_too_much(size_t bytes) const {
  if (!memory_limit_) return false;
  const size_t needed = std::max(max_live_bytes_, live_bytes_ + bytes);
  return held_bytes() + bytes > std::min(needed + (needed / 2), max_held_bytes(needed));
}

// Takes a block of up to twice the size. Failing that it frees one of half the size or more, whose users the
// new block will serve too. A block is only ever replaced by a larger one, so any loop converges on a fixed
// set, where LRU eviction could thrash for ever.
void CachingAllocator::reuse_nearby(Block& block) {
  // No block is larger than the whole cache. An absurd request would otherwise walk billions of size classes.
  if (block.bytes / 2 > cached_bytes_) return;
  for (size_t size = size_class(block.bytes + 1); size <= 2 * block.bytes; size = size_class(size + 1)) {
    block.data = reuse(size);
    if (block.data == nullptr) continue;
    block.spare_bytes = size - block.bytes;
    spare_bytes_ += block.spare_bytes;
    return;
  }
  for (size_t size = size_class(block.bytes / 2); size < block.bytes; size = size_class(size + 1)) {
    if (void* smaller = reuse(size)) return source_.release(smaller);
  }
}

// Half of the memory limit or, if that is more, the bytes needed plus a quarter of the rest.
size_t CachingAllocator::max_held_bytes(size_t needed) const {
  const size_t limit = memory_limit_.value_or(std::numeric_limits<size_t>::max());
  return std::max(limit / 2, limit - ((limit - std::min(needed, limit)) / 4 * 3));
}

void* CachingAllocator::acquire(size_t bytes) {
  if (held_bytes() + bytes > max_held_bytes(std::max(max_live_bytes_, live_bytes_ + bytes))) release_cached();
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

Buffer::Buffer(CachingAllocator& allocator, size_t bytes, Fit fit) : allocator_(allocator) {
  if (Guest* guest = Guest::on(allocator)) lent_ = guest->take(bytes);
  if (lent_) {
    block_ = {.data = lent_.get(), .kind = Block::Kind::borrowed};
    if (memory_debug()) allocator.source_.poison(block_.data, bytes);
    return;
  }
  try {
    block_ = allocator.take(bytes, fit);
  } catch (const OutOfMemory&) {
    // Here, where no lock of the allocator's is held, the handler may free tensors.
    const auto handler = out_of_memory_handler.load();
    if (handler == nullptr) throw;
    handler();
    block_ = allocator.take(bytes, fit);
  }
}

Buffer::Buffer(CachingAllocator& allocator, size_t bytes, void* memory)
    : allocator_(allocator), block_{.data = memory, .bytes = bytes, .kind = Block::Kind::borrowed} {
  allocator.count_live(bytes);
}

Buffer::~Buffer() { allocator_.give_back(block_); }

PrivatePool::~PrivatePool() {
  for (const auto& [bytes, block] : free_) allocator_.give_back(block);
}

}  // namespace backreel::detail
