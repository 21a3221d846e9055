#include <memory>

#include "core/runtime/user_kernels.h"
#include "core/util/override.h"
#include "cuda/runtime/gpu_runtime.h"
#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(GpuRuntime& runtime, const GpuContext& context, cudaGraph_t recorded)
      : runtime_(runtime), context_(context) {
    check_cuda(cudaGraphInstantiate(&runnable_, recorded, 0), "prepare a captured graph");
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  // CUDA lets queued launches finish.
  ~CudaGraph() override {
    const DeviceGuard guard(context_);
    if (cudaGraphExecDestroy(runnable_) != cudaSuccess) cudaGetLastError();
  }

  void launch() override { check_cuda(cudaGraphLaunch(runnable_, runtime_.stream()), "replay a graph"); }

 private:
  GpuRuntime& runtime_;
  const GpuContext& context_;
  cudaGraphExec_t runnable_ = nullptr;
};

}  // namespace

// cuda_stream() gives this thread the captured stream, so a user's kernels are captured too. The relaxed mode
// lets the work allocate, and load kernels and libraries, which is why it needs no run to warm up. No guard
// spans the work, which may itself choose a current GPU.
std::unique_ptr<Graph> GpuRuntime::capture(const std::function<void()>& work) {
  const StreamAccess access(*this, StreamAccess::Mode::alone);
  {
    const DeviceGuard guard(context_);
    check_cuda(cudaStreamBeginCapture(capture_stream_, cudaStreamCaptureModeRelaxed), "start a capture");
  }
  cudaGraph_t recorded = nullptr;
  try {
    const Override on_this_thread(recording, this);
    watch_own_kernels(Device::cuda(index_), work);
  } catch (...) {
    const DeviceGuard guard(context_);
    if (cudaStreamEndCapture(capture_stream_, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    cudaGetLastError();
    throw;
  }
  const DeviceGuard guard(context_);
  check_cuda(cudaStreamEndCapture(capture_stream_, &recorded),
             "capture the function, whose own CUDA calls must all be asynchronous and on cuda_stream()");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(recorded, cudaGraphDestroy);
  return std::make_unique<CudaGraph>(*this, context_, recorded);
}

}  // namespace backreel::detail::gpu
