#pragma once

#include <backreel/backreel.h>

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

namespace bench {

void check_cuda(cudaError_t status);

// Times calls by CUDA events on the library's stream, with the L2 cache flushed before each.
class GpuTimer {
 public:
  explicit GpuTimer(backreel::Device device);
  GpuTimer(const GpuTimer&) = delete;
  GpuTimer& operator=(const GpuTimer&) = delete;
  ~GpuTimer();

  // The median microseconds of each call. They take turns, so that a warming card slows them all alike.
  std::vector<double> medians(const std::vector<std::function<void()>>& calls);

 private:
  double time_once(const std::function<void()>& call);

  backreel::Tensor larger_than_cache_;
  cudaStream_t stream_;
  cudaEvent_t start_ = nullptr, stop_ = nullptr;
};

}  // namespace bench
