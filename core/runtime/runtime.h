#pragma once

#include <backreel/device.h>

#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <utility>

#include "core/kernels/fault.h"
#include "core/runtime/allocator.h"

namespace backreel::detail {

// A CUDA event: a point in a GPU's stream.
class Event {
 public:
  virtual ~Event() = default;

  virtual bool has_passed() const = 0;
  // Unlike `synchronize`, it leaves a kernel's fault for the next blocking call.
  virtual void wait() const = 0;
  // Waits for both events.
  virtual double seconds_since(const Event& earlier) const = 0;
};

// An instantiated CUDA graph.
class Graph {
 public:
  virtual ~Graph() = default;

  virtual void launch() = 0;
};

// What a device offers besides kernels. Runtimes are never destroyed, so a static tensor can outlive main.
class Runtime : public MemorySource {
 public:
  CachingAllocator& allocator() { return allocator_; }

  // The host's bytes may be reused as soon as this returns.
  virtual void upload(void* destination, const void* host, size_t bytes) = 0;
  // These two wait for queued work, and throw a fault that it left.
  virtual void download(void* host, const void* source, size_t bytes) = 0;
  virtual void synchronize() = 0;

  // Whether kernels here can use memory that a user points to. The CPU cannot tell.
  virtual bool can_reach(const void* /*address*/) { return true; }

  // For a user's own CUDA calls: unlike with a DeviceGuard, the GPU stays current.
  virtual void make_current() {}

  // Calls a Guest's work, unless an earlier one's kernel has left a fault.
  virtual void run_guest(const std::function<void()>& work) { work(); }
  // Makes what is queued on `waiting` from now on follow what is on `awaited`, without blocking the host.
  virtual void order_streams(CUstream_st* /*waiting*/, CUstream_st* /*awaited*/) {}
  // Blocks for every stream of the device, other libraries' too.
  virtual void wait_for_all_streams() noexcept {}

  // All null on the CPU, which has no stream.
  virtual CUstream_st* stream() { return nullptr; }
  virtual FaultSlot* fault_slot() { return nullptr; }
  virtual std::unique_ptr<Event> now() { return nullptr; }
  // What `work` queues goes into the graph, and is not run.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& /*work*/) { return nullptr; }

 protected:
  Runtime(std::string device_name, std::optional<size_t> memory_limit)
      : allocator_(*this, std::move(device_name), memory_limit) {}

 private:
  friend class StreamAccess;

  CachingAllocator allocator_;
  std::shared_mutex stream_mutex_;
};

// Held while a thread queues work on a GPU. A capture takes whatever reaches the stream, so it takes the
// lock exclusively. Inside another on the same GPU it does nothing.
class StreamAccess {
 public:
  enum class Mode { shared, exclusive };

  [[nodiscard]] explicit StreamAccess(Runtime& runtime, Mode mode = Mode::shared);
  ~StreamAccess();

 private:
  std::shared_lock<std::shared_mutex> shared_;
  std::unique_lock<std::shared_mutex> exclusive_;
};

Runtime& cpu_runtime();

struct GpuSearch {
  int count = 0;
  std::string why_none;
};

}  // namespace backreel::detail
