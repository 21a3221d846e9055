#pragma once

struct CUctx_st;  // What CUcontext points to.

namespace backreel::detail {

// A thread's current GPU is that of its current context. The driver API can restore "no context", where
// cudaSetDevice would initialize GPU 0, and can restore a context that the program created itself.
struct GpuContext {
  CUctx_st* primary;
  bool is_default;  // A thread with no context counts as being on this GPU.
  CUctx_st* (*current)();
  void (*make_current)(CUctx_st*);
};

// Makes a GPU the thread's current one until the end of a scope. Every CUDA call needs one.
class DeviceGuard {
 public:
  [[nodiscard]] explicit DeviceGuard(const GpuContext& gpu) : gpu_(gpu), callers_(gpu.current()) {
    if (callers_ != gpu.primary) gpu.make_current(gpu.primary);
    // No context already means this GPU, so ours stays current, and most programs never switch again.
    if (callers_ == nullptr && gpu.is_default) callers_ = gpu.primary;
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (callers_ != gpu_.primary) gpu_.make_current(callers_);
  }

 private:
  const GpuContext& gpu_;
  CUctx_st* callers_;
};

}  // namespace backreel::detail
