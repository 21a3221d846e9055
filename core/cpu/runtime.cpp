#include "core/runtime/runtime.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/cpu/huge_page_heap.h"
#include "core/cpu/quota.h"
#include "core/util/fork.h"

namespace backreel::detail {
namespace {

size_t usable_memory() {
  const auto physical =
      static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return std::min(physical, cpu::memory_quota().value_or(physical));
}

void copy_bytes(void* destination, const void* source, size_t bytes) {
  if (bytes > 0) std::memcpy(destination, source, bytes);
}

class CpuRuntime final : public Runtime {
 public:
  CpuRuntime() : Runtime("cpu", usable_memory()) {}

  void* acquire(size_t bytes) override {
    const bool is_large = bytes >= 2 * cpu::kHugePage;
    // A sanitizer sees only overruns of malloc's blocks.
    if (!is_large && bytes >= cpu::kHugePage / 8 && !memory_debug()) return shared_pages_.take(bytes);
    void* block = nullptr;
    if (posix_memalign(&block, is_large ? cpu::kHugePage : kCacheLine, bytes) != 0) return nullptr;
    if (is_large) cpu::advise_huge_pages(block, bytes);
    return block;
  }
  void release(void* block) noexcept override {
    if (!shared_pages_.give_back(block)) std::free(block);
  }
  void poison(void* block, size_t bytes) override { std::memset(block, 0xff, bytes); }

  void upload(void* destination, const void* host, size_t bytes) override {
    copy_bytes(destination, host, bytes);
  }
  void download(void* host, const void* source, size_t bytes) override { copy_bytes(host, source, bytes); }
  void synchronize() override {}

 private:
  static constexpr size_t kCacheLine = 64;

  cpu::HugePageHeap shared_pages_;
};

}  // namespace

Runtime& cpu_runtime() {
  return *made_once([] { return new CpuRuntime; });
}

}  // namespace backreel::detail
