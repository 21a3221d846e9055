#include "cuda/runtime/guest_streams.h"

#include <atomic>
#include <utility>
#include <vector>

#include "core/tensor/checks.h"
#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {
namespace {

// The tile counter has a cache line to itself.
constexpr size_t kArrivalsOffset = 512;
constexpr size_t kCounterBytes = kArrivalsOffset + (kArrivalCounters * sizeof(unsigned));

Counters counters_in(void* block) {
  return {static_cast<unsigned long long*>(block),
          reinterpret_cast<unsigned*>(static_cast<std::byte*>(block) + kArrivalsOffset)};
}

void zero_counters(void* block, cudaStream_t stream) {
  check_cuda(cudaMemsetAsync(block, 0, kCounterBytes, stream), "zero a stream's counters");
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "ask whether a stream is capturing");
  return status != cudaStreamCaptureStatusNone;
}

GuestStreams::GuestStreams() {
  void* pinned = nullptr;
  check_cuda(cudaMallocHost(&pinned, sizeof(FaultSlot)), "start the GPU");
  fault_slot_ = new (pinned) FaultSlot{};
}

bool GuestStreams::has_fault() const {
  return std::atomic_ref(fault_slot_->taken).load(std::memory_order_relaxed) != 0;
}

void GuestStreams::throw_any_fault() {
  if (!has_fault()) return;
  const std::scoped_lock lock(mutex_);
  check_cuda(cudaDeviceSynchronize(), "finish the GPU's work");
  const FaultSlot slot = std::exchange(*fault_slot_, {});
  if (slot.taken != 0) throw_fault(slot.fault);
}

Counters GuestStreams::counters(Guest& guest) {
  if (guest.counters) return counters_in(guest.counters.get());
  // A graph may be replayed on any stream, so it has counters of its own.
  if (is_capturing(guest.stream())) {
    guest.counters = guest.take(kCounterBytes);
    zero_counters(guest.counters.get(), guest.stream());
    return counters_in(guest.counters.get());
  }
  unsigned long long id = 0;
  check_cuda(cudaStreamGetId(guest.stream(), &id), "identify a stream");
  const std::scoped_lock lock(mutex_);
  if (const auto found = counters_.find(id); found != counters_.end()) return found->second;
  void* block = nullptr;
  check_cuda(cudaMalloc(&block, kCounterBytes), "allocate a stream's counters");
  zero_counters(block, guest.stream());
  return counters_[id] = counters_in(block);
}

void GuestStreams::upload(const Guest& guest, void* destination, const void* host, size_t bytes) {
  Checks("capture").that(!is_capturing(guest.stream()),
                         "a CUDA graph would not see a later change to an argument on the CPU, so sizes and "
                         "indices must be on the GPU");
  // The driver stages pageable memory before it returns. The caller's may be pinned.
  const auto* first = static_cast<const std::byte*>(host);
  const std::vector<std::byte> pageable(first, first + bytes);
  check_cuda(cudaMemcpyAsync(destination, pageable.data(), bytes, cudaMemcpyHostToDevice, guest.stream()),
             "copy to the GPU");
}

}  // namespace backreel::detail::gpu
