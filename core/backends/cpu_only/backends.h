#pragma once

#include "host_device.h"
#include "runtime.h"
#include "span.h"

// The backends of a build without CUDA. No Device names a GPU here, so there is nothing to choose.
namespace backreel::detail {

inline GpuCensus find_gpus() { return {.count = 0, .why_none = "backreel was built without CUDA"}; }

inline Runtime& runtime(Device /*device*/) { return cpu_runtime(); }

// Around whatever is queued on a device.
using Submission = DeviceSpan;

template <class Kernel>
void launch(Device device, const Kernel& kernel) {
  const Submission submission(device);
  kernel.run(Cpu{});
}

}  // namespace backreel::detail
