#pragma once

#include <backreel/device.h>

#include <string>
#include <utility>

#include "allocator.h"
#include "fault.h"

namespace backreel::detail {

// What a device offers besides kernels. Runtimes are never destroyed, so a static tensor can outlive main.
class Runtime : public MemorySource {
 public:
  CachingAllocator& allocator() { return allocator_; }

  // The host's bytes may be reused as soon as this returns.
  virtual void upload(void* destination, const void* host, size_t bytes) = 0;
  // These two wait for queued work, and throw a fault that it left.
  virtual void download(void* host, const void* source, size_t bytes) = 0;
  virtual void synchronize() = 0;

  // Both null on the CPU.
  virtual CUstream_st* stream() = 0;
  virtual FaultSlot* fault_slot() = 0;

 protected:
  Runtime(std::string device_name, size_t soft_limit)
      : allocator_(*this, std::move(device_name), soft_limit) {}

 private:
  CachingAllocator allocator_;
};

Runtime& cpu_runtime();

struct GpuCensus {
  int count = 0;
  std::string why_none;
};

}  // namespace backreel::detail
