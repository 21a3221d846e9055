#pragma once

#include <backreel/tensor.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "core/runtime/footprint.h"
#include "core/runtime/runtime.h"
#include "core/tensor/generator.h"

namespace backreel::detail {

// A GPU's work, recorded without being run, with all the memory that it touches.
class Capture {
 public:
  using Fill = std::function<void(void* host)>;

  explicit Capture(Device device);

  // Calls `work` once. Other threads that use the GPU wait meanwhile.
  void run(const std::function<void()>& work);
  // Throws unless each tensor that the work made is gone, or is held by these handles alone.
  void check_nothing_escaped(Tensors handles) const;
  void replay();
  const Footprint& footprint() const { return footprint_; }

  // The capture that this thread is recording, or null. The rest is for the work that it records.
  static Capture* in_progress();

  Device device() const { return device_; }
  // Memory that no recorded kernel has used, so it can be filled before a replay.
  Tensor reserve(const Shape& shape, DType dtype);
  // Bytes that `fill` writes anew before each replay.
  Tensor refreshed(size_t bytes, Fill fill);
  // What the host holds now, for every replay.
  Tensor constant(const Shape& shape, DType dtype, const void* host);
  Draw next_draw();
  // It is called before each replay has changed anything, and throws to prevent it.
  void guard_replays(std::function<void()> guard) { guards_.push_back(std::move(guard)); }
  // For an object whose destructor waits for the GPU.
  void keep_while_recording(std::shared_ptr<void> object) {
    kept_while_recording_.push_back(std::move(object));
  }

 private:
  class Recorder;
  struct Upload {
    Tensor destination;
    std::vector<std::byte> bytes;
    Fill fill;
  };
  struct HostConstant {
    Tensor tensor, as_recorded;
  };

  Device device_;
  PrivatePool pool_;
  std::unique_ptr<Graph> graph_;
  Footprint footprint_;
  std::vector<HostConstant> host_constants_;
  std::vector<Upload> constants_, refreshed_;
  std::vector<std::function<void()>> guards_;
  std::vector<std::shared_ptr<void>> kept_while_recording_;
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

// For a call that would need results from the GPU. Given a device, it waits only if that is a GPU, or the CPU
// in a function that was captured for it.
void refuse_waiting_in_capture(const char* op);
void refuse_waiting_in_capture(const char* op, Device device);
// For a call that changes only the host, and so would not be replayed.
void refuse_setting_in_capture(const char* op);

// Bytes for a kernel on the device, which `fill` writes now or, in a capture, before each replay.
Tensor values_from_host(Device device, size_t bytes, Capture::Fill fill);

}  // namespace backreel::detail
