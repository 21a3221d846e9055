#pragma once

#include <optional>
#include <type_traits>

#include "core/kernels/host_device.h"
#include "core/profiler/span.h"
#include "core/runtime/device_guard.h"
#include "core/runtime/runtime.h"

// Sends work to a device's backend. A build without CUDA names no GPU function here, so it needs no stubs.
namespace backreel::detail {

#if BACKREEL_WITH_CUDA

GpuSearch find_gpus();
Runtime& gpu_runtime(Gpu gpu);
const GpuContext& gpu_context(Gpu gpu);

inline Runtime& runtime(Device device) {
  return device.is_cpu() ? cpu_runtime() : gpu_runtime(Gpu{device.index()});
}

// The scope of a launch or a copy: it locks the stream, makes the GPU current and tells the profiler.
class Submission {
 public:
  [[nodiscard]] explicit Submission(Device device) : gpu_(access_to(device)), span_(device) {}

 private:
  struct GpuAccess {
    explicit GpuAccess(Gpu gpu) : stream(gpu_runtime(gpu)), device(gpu_context(gpu)) {}

    StreamAccess stream;
    DeviceGuard device;
  };

  static std::optional<GpuAccess> access_to(Device device) {
    if (device.is_cpu()) return std::nullopt;
    return std::optional<GpuAccess>(std::in_place, Gpu{device.index()});
  }

  std::optional<GpuAccess> gpu_;
  DeviceSpan span_;
};

#else

inline GpuSearch find_gpus() { return {.count = 0, .why_none = "backreel was built without CUDA"}; }
inline Runtime& runtime(Device /*device*/) { return cpu_runtime(); }
using Submission = DeviceSpan;

#endif

// Calls `function` with the device's tag: Cpu or Gpu.
auto visit_backend([[maybe_unused]] Device device, const auto& function) {
#if BACKREEL_WITH_CUDA
  if (device.is_cuda()) return function(Gpu{device.index()});
#endif
  return function(Cpu{});
}

template <class Params>
void launch(Device device, const Params& params) {
  const Submission submission(device);
  visit_backend(device, [&](auto backend) { params.run(backend); });
}

// For a kernel that has no CPU form. The device must be a GPU.
template <class Params>
void launch_on_gpu(Device device, const Params& params) {
  const Submission submission(device);
  visit_backend(device, [&]<class Backend>(Backend backend) {
    if constexpr (std::is_same_v<Backend, Gpu>) params.run(backend);
  });
}

}  // namespace backreel::detail
