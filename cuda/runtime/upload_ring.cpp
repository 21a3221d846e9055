#include "cuda/runtime/upload_ring.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/cpu/parallel.h"
#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {

UploadRing::UploadRing(cudaStream_t stream) : stream_(stream) {
  for (Half& half : halves_) {
    check_cuda(cudaMallocHost(&half.pinned, kHalfBytes), "pin memory for uploads");
    check_cuda(cudaEventCreateWithFlags(&half.drained, cudaEventDisableTiming), "create an event");
  }
}

void UploadRing::upload(void* destination, const void* host, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (size_t done = 0; done < bytes;) {
    if (used_ == kHalfBytes) switch_halves();
    const size_t piece = std::min(bytes - done, kHalfBytes - used_);
    std::byte* staged = static_cast<std::byte*>(halves_[0].pinned) + used_;
    // One thread copies far more slowly than the bus does.
    constexpr int64_t kTaskBytes = int64_t{512} << 10U;
    cpu::parallel_for(static_cast<int64_t>(piece), kTaskBytes, [&](int64_t begin, int64_t end) {
      std::memcpy(staged + begin, static_cast<const std::byte*>(host) + done + begin, end - begin);
    });
    check_cuda(cudaMemcpyAsync(static_cast<std::byte*>(destination) + done, staged, piece,
                               cudaMemcpyHostToDevice, stream_),
               "copy to the GPU");
    constexpr size_t kAlignment = 256;
    used_ += (piece + kAlignment - 1) / kAlignment * kAlignment;
    done += piece;
  }
}

void UploadRing::switch_halves() {
  check_cuda(cudaEventRecord(halves_[0].drained, stream_), "record an event");
  check_cuda(cudaEventSynchronize(halves_[1].drained), "wait for earlier copies to the GPU");
  std::swap(halves_[0], halves_[1]);
  used_ = 0;
}

}  // namespace backreel::detail::gpu
