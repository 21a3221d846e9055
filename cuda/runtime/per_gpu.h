#pragma once

#include <backreel/device.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "core/kernels/host_device.h"
#include "cuda/runtime/driver.h"

namespace backreel::detail::gpu {

// What `create()` points to, made once for each GPU and each place that calls this. If it throws, the next
// call tries again. Nothing is ever destroyed, because CUDA may shut down before our statics would.
template <class Create>
auto& once_per_gpu(Gpu device, const Create& create) {
  struct Slot {
    std::mutex mutex;
    std::atomic<decltype(create())> value = nullptr;
  };
  refuse_gpus_after_fork();
  static auto* const slots = new std::vector<Slot>(cuda_device_count());
  Slot& slot = (*slots)[device.index];
  if (slot.value == nullptr) {
    const std::scoped_lock lock(slot.mutex);
    if (slot.value == nullptr) slot.value = create();
  }
  return *slot.value;
}

}  // namespace backreel::detail::gpu
