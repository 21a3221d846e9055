#pragma once

#include <backreel/tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "core/runtime/footprint.h"
#include "core/runtime/runtime.h"
#include "core/tensor/generator.h"

namespace backreel::detail {

// A captured CUDA graph, with all the memory that it touches.
class Capture {
 public:
  using Fill = std::function<void(void* host)>;

  explicit Capture(Device device);

  // Calls `work` once. Other threads that use the GPU wait meanwhile.
  void run(const std::function<void()>& work);
  void check_nothing_escaped(Tensors handles) const;  // See Footprint's.
  void replay();
  const Footprint& footprint() const { return footprint_; }

  // This thread's capture, or null. The members below are for the work that is being captured.
  static Capture* in_progress();

  Device device() const { return device_; }
  // Memory that no captured kernel has used, so it can be filled before a replay.
  Tensor reserve(const Shape& shape, DType dtype);
  // Bytes that `fill` writes anew before each replay.
  Tensor refreshed(size_t bytes, Fill fill);
  // A snapshot of host memory, which every replay reads.
  Tensor constant(const Shape& shape, DType dtype, const void* host);
  Draw next_draw();
  // `guard` runs before each replay has changed anything, and may throw to prevent it.
  void guard_replays(std::function<void()> guard) { guards_.push_back(std::move(guard)); }
  // For an object whose destructor waits for the GPU.
  void keep_while_capturing(std::shared_ptr<void> object) {
    kept_while_capturing_.push_back(std::move(object));
  }

 private:
  class WriteTracker;
  struct Upload {
    Tensor destination;
    std::vector<std::byte> bytes;
    Fill fill;
  };
  struct HostConstant {
    Tensor tensor, as_captured;
  };

  Device device_;
  PrivatePool pool_;
  std::unique_ptr<Graph> graph_;
  Footprint footprint_;
  std::vector<HostConstant> host_constants_;
  std::vector<Upload> constants_, refreshed_;
  std::vector<std::function<void()>> guards_;
  std::vector<std::shared_ptr<void>> kept_while_capturing_;
  const GeneratorState* first_draw_ = nullptr;  // On the GPU.
  uint64_t draws_ = 0;
};

// While one lives, its thread runs a captured function on the CPU, which refuses what a GPU would.
class CpuCapture final : public Footprint::Observer {
 public:
  [[nodiscard]] explicit CpuCapture(Footprint& footprint);
  ~CpuCapture();

  static bool is_in_progress();
};

// Throws during capture, for a call that would wait for the GPU. Given the CPU as its device, it throws only
// inside a CpuCapture.
void refuse_waiting_in_capture(const char* op);
void refuse_waiting_in_capture(const char* op, Device device);
// Likewise for a call that changes only host state, and so would not be replayed.
void refuse_setting_in_capture(const char* op);

// Bytes for a kernel on the device, which `fill` writes now or, in a capture, before each replay.
Tensor values_from_host(Device device, size_t bytes, Capture::Fill fill);

}  // namespace backreel::detail
