#pragma once

#include "host_device.h"
#include "runtime.h"

// The backends of a build with CUDA.
namespace backreel::detail {

GpuCensus find_gpus();
Runtime& gpu_runtime(Gpu gpu);

inline Runtime& runtime(Device device) {
  return device.is_cpu() ? cpu_runtime() : gpu_runtime(Gpu{device.index()});
}

template <class Kernel>
void launch(Device device, const Kernel& kernel) {
  if (device.is_cpu()) {
    kernel.run(Cpu{});
  } else {
    kernel.run(Gpu{device.index()});
  }
}

}  // namespace backreel::detail
