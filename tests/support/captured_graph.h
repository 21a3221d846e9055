#pragma once

#include <cuda_runtime_api.h>

#include "testing.h"

namespace backreel::testing {

// A call's launches, as a CUDA graph. Capturing refuses any call that waits for the GPU.
class CapturedGraph {
 public:
  CapturedGraph(Device device, const std::function<Tensor()>& call) : stream_(cuda_stream(device)) {
    static_cast<void>(call());  // Leaves its buffers in the cache.
    REQUIRE(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal) == cudaSuccess);
    result_ = call();
    REQUIRE(cudaStreamEndCapture(stream_, &graph_) == cudaSuccess);
    REQUIRE(cudaGraphInstantiate(&replay_, graph_, 0) == cudaSuccess);
  }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;
  ~CapturedGraph() {
    cudaGraphExecDestroy(replay_);
    cudaGraphDestroy(graph_);
  }

  const Tensor& replay() const {
    REQUIRE(cudaGraphLaunch(replay_, stream_) == cudaSuccess);
    return result_;
  }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t replay_ = nullptr;
  Tensor result_;
};

}  // namespace backreel::testing
