#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <mutex>

#include "core/runtime/device_guard.h"
#include "core/runtime/runtime.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/guest_streams.h"
#include "cuda/runtime/upload_ring.h"

namespace backreel::detail::gpu {

class GpuRuntime final : public Runtime {
 public:
  // Starts the GPU on first use.
  static GpuRuntime& of(Gpu device);

  void* acquire(size_t bytes) override;
  void release(void* block) noexcept override;
  void poison(void* block, size_t bytes) override;

  void upload(void* destination, const void* host, size_t bytes) override;
  void download(void* host, const void* source, size_t bytes) override;
  void synchronize() override;
  bool can_reach(const void* address) override;

  void make_current() override;

  void run_guest(const std::function<void()>& work) override;
  void order_streams(cudaStream_t waiting, cudaStream_t awaited) override;
  void wait_for_all_streams() noexcept override;

  // A thread that is capturing gets the capture stream, and a Guest its own. Use it inside a Submission.
  cudaStream_t stream() override;
  FaultSlot* fault_slot() override;
  std::unique_ptr<Event> now() override;
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override;

  const GpuTraits& traits() const { return traits_; }
  Counters counters();
  // Code that the driver JIT-compiled from sm_80's PTX has no griddepcontrol.wait, on any GPU.
  bool supports_pdl() const { return code_architecture_ >= 90; }

 private:
  // In pinned memory.
  struct Fetched {
    FaultSlot slot;
    std::array<std::byte, 4096> download;
  };

  GpuRuntime(int index, int code_architecture);

  // Waits for the stream, and throws any fault. On the way it copies bytes that fit in Fetched to the host.
  void fetch_and_wait(void* host, const void* source, size_t bytes);

  static constinit inline thread_local GpuRuntime* capturing = nullptr;

  int index_, code_architecture_;
  const GpuContext& context_;
  // It is blocking, so that a user's work on the legacy default stream stays in order with ours.
  cudaStream_t stream_;
  // Capturing a blocking stream would make the legacy default stream fail on every thread.
  cudaStream_t capture_stream_;
  GpuTraits traits_;
  UploadRing uploads_;
  FaultSlot* fault_slot_;
  Counters counters_;
  GuestStreams guests_;
  Fetched* fetched_ = nullptr;
  std::mutex fetched_mutex_;
};

}  // namespace backreel::detail::gpu
