#include "tests/support/host_heap.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace backreel::testing::host_heap {
namespace {

constexpr std::align_val_t kUsualAlignment{__STDCPP_DEFAULT_NEW_ALIGNMENT__};

constinit std::atomic<int64_t> made = 0;
constinit std::atomic<int64_t> freed = 0;

#ifdef __SANITIZE_ADDRESS__

// The sanitizer's own array forms, which still check that each delete matches its new.
void* acquire(size_t bytes, std::align_val_t alignment) { return operator new[](bytes, alignment); }
void release(void* block, size_t bytes, std::align_val_t alignment) {
  operator delete[](block, bytes, alignment);
}

#else

void* acquire(size_t bytes, std::align_val_t alignment) {
  void* block = nullptr;
  const auto boundary = static_cast<size_t>(std::max(alignment, kUsualAlignment));
  if (posix_memalign(&block, boundary, std::max<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
  return block;
}
void release(void* block, size_t /*bytes*/, std::align_val_t /*alignment*/) { std::free(block); }

#endif

void* take(size_t bytes, std::align_val_t alignment = kUsualAlignment) {
  if (before_each_allocation != nullptr) before_each_allocation();
  void* block = acquire(bytes, alignment);
  ++made;
  return block;
}

// `bytes` is 0 where the caller does not know it.
void give_back(void* block, size_t bytes, std::align_val_t alignment = kUsualAlignment) {
  if (block == nullptr) return;
  ++freed;
  release(block, bytes, alignment);
}

}  // namespace

int64_t allocations() { return made; }
int64_t live_allocations() { return made - freed; }

}  // namespace backreel::testing::host_heap

using backreel::testing::host_heap::give_back;
using backreel::testing::host_heap::take;

void* operator new(size_t bytes) { return take(bytes); }
void* operator new(size_t bytes, std::align_val_t alignment) { return take(bytes, alignment); }
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept try {
  return take(bytes);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void operator delete(void* block) noexcept { give_back(block, 0); }
void operator delete(void* block, size_t bytes) noexcept { give_back(block, bytes); }
void operator delete(void* block, const std::nothrow_t& /*tag*/) noexcept { give_back(block, 0); }
void operator delete(void* block, std::align_val_t alignment) noexcept { give_back(block, 0, alignment); }
void operator delete(void* block, size_t bytes, std::align_val_t alignment) noexcept {
  give_back(block, bytes, alignment);
}
