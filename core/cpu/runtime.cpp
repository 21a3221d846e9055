#include "core/runtime/runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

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
    void* block = nullptr;
    const bool is_large = bytes >= 2 * kHugePage;
    if (posix_memalign(&block, is_large ? kHugePage : kCacheLine, bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
    // Huge pages are quicker to touch for the first time and to stride through. It is only advice.
    if (is_large) madvise(block, bytes, MADV_HUGEPAGE);
#endif
    return block;
  }
  void release(void* block) noexcept override { std::free(block); }
  void poison(void* block, size_t bytes) override { std::memset(block, 0xff, bytes); }

  void upload(void* destination, const void* host, size_t bytes) override {
    copy_bytes(destination, host, bytes);
  }
  void download(void* host, const void* source, size_t bytes) override { copy_bytes(host, source, bytes); }
  void synchronize() override {}

 private:
  static constexpr size_t kCacheLine = 64;
  static constexpr size_t kHugePage = size_t{2} << 20U;
};

}  // namespace

Runtime& cpu_runtime() {
  return *made_once([] { return new CpuRuntime; });
}

}  // namespace backreel::detail
