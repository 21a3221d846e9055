#pragma once

#include <optional>

#include "device_guard.h"
#include "host_device.h"
#include "runtime.h"
#include "span.h"

// The backends of a build with CUDA.
namespace backreel::detail {

GpuCensus find_gpus();
Runtime& gpu_runtime(Gpu gpu);
const GpuContext& gpu_context(Gpu gpu);

inline Runtime& runtime(Device device) {
  return device.is_cpu() ? cpu_runtime() : gpu_runtime(Gpu{device.index()});
}

// Around whatever is queued on a device.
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

template <class Kernel>
void launch(Device device, const Kernel& kernel) {
  const Submission submission(device);
  if (device.is_cpu()) {
    kernel.run(Cpu{});
  } else {
    kernel.run(Gpu{device.index()});
  }
}

}  // namespace backreel::detail
