#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <unordered_map>

#include "core/kernels/fault.h"
#include "core/runtime/guest.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail::gpu {

// While one lives, its thread may allocate and load code although some stream is capturing.
class RelaxedCapture {
 public:
  [[nodiscard]] RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

bool is_capturing(cudaStream_t stream);

// What a GPU's runtime keeps for its own stream, for those of other frameworks. Their kernels may run side by
// side. The GPU must be current in every call.
class GuestStreams {
 public:
  GuestStreams();

  FaultSlot* fault_slot() const { return fault_slot_; }
  bool has_fault() const;
  // If a kernel has left a fault by now, it waits for the whole GPU and throws that.
  void throw_any_fault();
  Counters counters(Guest& guest);
  static void upload(const Guest& guest, void* destination, const void* host, size_t bytes);

 private:
  FaultSlot* fault_slot_;  // In pinned memory, where the host sees it without waiting.
  std::mutex mutex_;
  std::unordered_map<unsigned long long, Counters> counters_;  // By the stream's id.
};

}  // namespace backreel::detail::gpu
