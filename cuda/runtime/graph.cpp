#include <memory>

#include "core/runtime/user_kernels.h"
#include "core/util/override.h"
#include "cuda/runtime/gpu_runtime.h"
#include "cuda/runtime/status.h"

namespace backreel::detail::gpu {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(GpuRuntime& runtime, const GpuContext& context, cudaGraph_t captured)
      : runtime_(runtime), context_(context) {
    check_cuda(cudaGraphInstantiate(&executable_, captured, 0), "prepare a captured graph");
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  // CUDA lets queued launches finish.
  ~CudaGraph() override {
    const DeviceGuard guard(context_);
    if (cudaGraphExecDestroy(executable_) != cudaSuccess) cudaGetLastError();
  }

  void launch() override { check_cuda(cudaGraphLaunch(executable_, runtime_.stream()), "replay a graph"); }

 private:
  GpuRuntime& runtime_;
  const GpuContext& context_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace

// cuda_stream() gives this thread the captured stream, so a user's kernels are captured too. The relaxed mode
// lets the work allocate, and load kernels and libraries, so it needs no warm-up run. No guard
// spans the work, which may itself choose a current GPU.
std::unique_ptr<Graph> GpuRuntime::capture(const std::function<void()>& work) {
  const StreamAccess access(*this, StreamAccess::Mode::exclusive);
  {
    const DeviceGuard guard(context_);
    check_cuda(cudaStreamBeginCapture(capture_stream_, cudaStreamCaptureModeRelaxed), "start a capture");
  }
  cudaGraph_t captured = nullptr;
  try {
    const Override on_this_thread(capturing, this);
    watch_user_kernels(Device::cuda(index_), work);
  } catch (...) {
    const DeviceGuard guard(context_);
    if (cudaStreamEndCapture(capture_stream_, &captured) == cudaSuccess) cudaGraphDestroy(captured);
    cudaGetLastError();
    throw;
  }
  const DeviceGuard guard(context_);
  check_cuda(cudaStreamEndCapture(capture_stream_, &captured),
             "capture the function, whose own CUDA calls must all be asynchronous and on cuda_stream()");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(captured, cudaGraphDestroy);
  return std::make_unique<CudaGraph>(*this, context_, captured);
}

}  // namespace backreel::detail::gpu
