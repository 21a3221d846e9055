#include <list>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "core/runtime/allocator.h"
#include "core/tensor/storage_observer.h"
#include "tests/support/memory_debug.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::Buffer;
using detail::CachingAllocator;

// A device with 4096 bytes.
class SmallDevice : public detail::MemorySource {
 public:
  void* acquire(size_t bytes) override {
    if (held() + bytes > 4096) return nullptr;
    std::vector<std::byte> block(bytes);
    void* address = block.data();
    blocks_[address] = std::move(block);
    return address;
  }
  void release(void* block) noexcept override { blocks_.erase(block); }
  void poison(void* /*block*/, size_t /*bytes*/) override {}

  size_t held() const {
    size_t bytes = 0;
    for (const auto& [address, block] : blocks_) bytes += block.size();
    return bytes;
  }

 private:
  std::map<void*, std::vector<std::byte>> blocks_;
};

CPU_TEST("allocator: empties its cache before it gives up") {
  const MemoryDebug off(false);
  SmallDevice source;
  CachingAllocator allocator(source, "small", std::nullopt);
  const Buffer kept(allocator, 1024);
  CHECK(Buffer(allocator, 2048).data() != nullptr);
  CHECK(source.held() == 3072);
  CHECK(Buffer(allocator, 3072).data() != nullptr);
  EXPECT_ERROR(Buffer(allocator, 3500),
               "allocate: small is out of memory: needed 3584 bytes, with 1024 live (peak 4096)");
  CHECK(source.held() == 1024);
  CHECK(allocator.stats().live_bytes == 1024);
}

CPU_TEST("allocator: keeps its cache under the memory limit") {
  const MemoryDebug off(false);
  SmallDevice source;
  CachingAllocator allocator(source, "small", 2000);
  CHECK(Buffer(allocator, 640).data() != nullptr);
  const Buffer larger(allocator, 1536);
  CHECK(source.held() == 1536);
}

// It has no memory, and counts the requests.
class CountingSource : public detail::MemorySource {
 public:
  void* acquire(size_t /*bytes*/) override { return ++requests, this; }
  void release(void* /*block*/) noexcept override {}
  void poison(void* /*block*/, size_t /*bytes*/) override {}

  int requests = 0;
};

// Layers keep activations of several widths, which backward frees as it makes their gradients.
void take_step(CachingAllocator& allocator, size_t length) {
  std::list<Buffer> kept;
  constexpr std::array<size_t, 4> kRowBytes{1024, 4096, 3072, 1024};
  for (size_t i = 0; i < 24; ++i) kept.emplace_back(allocator, length * kRowBytes[i % 4]);
  kept.emplace_back(allocator, length * 20'000);
  for (size_t i = 0; !kept.empty(); kept.pop_back()) {
    Buffer(allocator, length * kRowBytes[i++ % 4] * 2).data();
  }
}

CPU_TEST(
    "allocator: lengths that vary hold about twice what the longest needs, and blocks are still reused") {
  const MemoryDebug off(false);
  for (const int64_t longest : {400, 4000}) {
    CountingSource source;
    CachingAllocator allocator(source, "host", size_t{1} << 40U);
    for (int step = 0; step < 300; ++step) take_step(allocator, any_between(1, longest));
    const int requests = source.requests;
    for (int step = 0; step < 300; ++step) take_step(allocator, any_between(1, longest));
    CHECK(source.requests - requests < 150);  // Of 15,000 blocks.
    const MemoryStats stats = allocator.stats();
    CHECK(stats.live_bytes == 0);
    CHECK(stats.cached_bytes < stats.peak_bytes * 5 / 2);
  }
}

CPU_TEST("allocator: a steady loop asks for nothing after its first steps, even in most of the memory") {
  const MemoryDebug off(false);
  for (const size_t limit : {size_t{1} << 40U, size_t{120'000'000}}) {
    CountingSource source;
    CachingAllocator allocator(source, "host", limit);
    for (int step = 0; step < 2; ++step) take_step(allocator, 1000);
    const int requests = source.requests;
    for (int step = 0; step < 5; ++step) take_step(allocator, 1000);
    CHECK(source.requests == requests);
    CHECK(allocator.stats().peak_bytes > 60'000'000);
  }
}

CPU_TEST("allocator: a size class wastes at most an eighth") {
  for (size_t bytes = 1; bytes < size_t{1} << 40U; bytes += (bytes / 3) + 1) {
    const size_t rounded = CachingAllocator::size_class(bytes);
    CHECK(rounded >= bytes);
    CHECK(rounded - bytes <= std::max<size_t>(bytes / 8, 63));
  }
}

DEVICE_TEST("memory: the counters follow a tensor's life") {
  const MemoryDebug off(false);
  constexpr size_t kBytes = size_t{1} << 20U;
  empty_cache(device);
  reset_peak_memory(device);
  const size_t before = memory_stats(device).live_bytes;

  Tensor x = empty({kBytes}, {.dtype = u8, .device = device});
  const void* address = x.raw_data();
  x = x.slice(0, 0, 1);
  CHECK(memory_stats(device).live_bytes == before + kBytes);
  x = {};
  CHECK(memory_stats(device).live_bytes == before);
  CHECK(memory_stats(device).peak_bytes == before + kBytes);
  CHECK(memory_stats(device).cached_bytes == kBytes);
  CHECK(empty({kBytes - 100}, {.dtype = u8, .device = device}).raw_data() == address);
  empty_cache(device);
  CHECK(memory_stats(device).cached_bytes == 0);
}

CPU_TEST("memory: the smallest tensors are counted, aligned and apart") {
  const MemoryDebug off(false);
  const size_t before = memory_stats(device).live_bytes;
  Tensors tensors;
  for (int bytes = 1; bytes <= 300; ++bytes) {
    const size_t earlier = memory_stats(device).live_bytes;
    tensors.push_back(full({bytes}, bytes % 256, {.dtype = u8}));
    CHECK(memory_stats(device).live_bytes >= earlier + bytes);
    CHECK(reinterpret_cast<uintptr_t>(tensors.back().raw_data()) % 64 == 0);
  }
  for (const Tensor& x : tensors) {
    expect_values(x, std::vector(x.numel(), static_cast<double>(x.numel() % 256)));
  }
  tensors.clear();
  CHECK(memory_stats(device).live_bytes == before);
}

DEVICE_TEST("memory: debug mode poisons and does not cache") {
  const MemoryDebug on(true);
  empty_cache(device);
  for (const DType dtype : kFloats) {
    expect_values(empty({2}, {.dtype = dtype, .device = device}), {kNan, kNan});
  }
  CHECK(memory_stats(device).cached_bytes == 0);
}

// Notes each event by its initial.
class Listener final : public detail::StorageObserver {
 public:
  std::string events;

  void made(const std::shared_ptr<detail::Storage>& /*storage*/) override { events += 'm'; }
  void used(const Tensor& /*tensor*/) override { events += 'u'; }
  void written(const Tensor& /*tensor*/) override { events += 'w'; }
};

CPU_TEST("StorageObserver: observes its own thread and scope, and sees a write before it happens") {
  Listener outer;
  Tensor x = empty({2});
  {
    Listener inner;
    x.zero_();
    std::thread([] { ones({2}); }).join();
    CHECK(inner.events == "wu");
  }
  x.copy_(empty({2}));
  CHECK(outer.events == "mwumwuu");
}

// Marked slow to keep it from the sanitizers, which report a failed allocation as a fault.
DEVICE_TEST("memory: running out throws, and the program goes on [slow]") {
  const Tensor kept = ones({3}, {.device = device});
  CHECK_THROWS_AS(empty({int64_t{1} << 56}, {.device = device}), OutOfMemory);
  expect_values(kept + kept, {2, 2, 2});
}

}  // namespace
}  // namespace backreel::testing
