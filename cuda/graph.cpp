#include <memory>

#include "gpu_runtime.h"
#include "status.h"

namespace backreel::detail::gpu {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(GpuRuntime& runtime, cudaGraph_t recorded) : runtime_(runtime) {
    check_cuda(cudaGraphInstantiate(&runnable_, recorded, 0), "prepare a captured graph");
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  // CUDA lets queued launches finish.
  ~CudaGraph() override {
    if (cudaGraphExecDestroy(runnable_) != cudaSuccess) cudaGetLastError();
  }

  void launch() override { check_cuda(cudaGraphLaunch(runnable_, runtime_.stream()), "replay a graph"); }

 private:
  GpuRuntime& runtime_;
  cudaGraphExec_t runnable_ = nullptr;
};

}  // namespace

// It is the one stream that is captured, so a user's kernels are too. The relaxed mode lets the work
// allocate, and load kernels and libraries, which is why it needs no run to warm up.
std::unique_ptr<Graph> GpuRuntime::record(const std::function<void()>& work) {
  const StreamAccess access(*this, StreamAccess::Mode::alone);
  check_cuda(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "start a capture");
  cudaGraph_t recorded = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream_, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    cudaGetLastError();
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream_, &recorded),
             "capture the function, whose own CUDA calls must all be asynchronous and on cuda_stream()");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(recorded, cudaGraphDestroy);
  return std::make_unique<CudaGraph>(*this, recorded);
}

}  // namespace backreel::detail::gpu
